import pytest

from upslope.runners.ray.session import connected


@pytest.fixture(scope="module")
def local_ray():
    """One Ray for a module's runs, which leave it open."""
    with connected("local"):
        yield
