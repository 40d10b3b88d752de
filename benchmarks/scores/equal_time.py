"""Ten minutes of HalfCheetah on one core each."""

import argparse

from benchmarks.harness import peers
from benchmarks.results import record

ROWS = "sac:upslope", "sac:sbx", "td3:upslope"


def main() -> None:
    """Run the chosen rows."""
    parser, names = argparse.ArgumentParser(description=__doc__), ", ".join(ROWS)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"some of {names}")
    words = parser.parse_args().rows
    if unknown := [word for word in words if word not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {names}")
    pairs = [word.split(":") for word in words]
    for _, library in pairs:
        peers.python_for(library)
    results = peers.on_a_core_each((f"equal-time-{agent}", library, 0) for agent, library in pairs)
    for (agent, library), x in zip(pairs, results, strict=True):
        cells = (
            peers.TITLES[library],
            agent,
            *(f"{x[name]:,.0f}" for name in ("steps", "seconds", "value")),
        )
        record("equal-time", *cells, cores=1)


if __name__ == "__main__":
    main()
