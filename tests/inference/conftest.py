import pytest

from tests.support import drive, probes


@pytest.fixture(scope="session")
def recurrent_policy():
    """Trained with masks, and reads the last action and reward. Call `reset` before acting."""
    agent = drive.small(memory="gru", see_last_action=True, see_last_reward=True)
    return drive.train(agent, probes.Track, steps=640).policy
