"""The command line of a benchmark that is made of parts."""

import argparse
from collections.abc import Callable, Mapping


def run_parts(description: str | None, parts: Mapping[str, Callable[[], bool]]) -> int:
    """Run the parts that are named, or all. Each says whether it met its bound."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    words = parser.parse_args().parts or parts
    if unknown := [word for word in words if word not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    return int(not all([parts[word]() for word in words]))  # noqa: C419
