"""An hour of HalfCheetah on one core each: `python benchmarks/hour.py [AGENT:LIBRARY ...]`.

It prints rows for docs/scores.md.
"""

import sys

import peers

ROWS = "sac:upslope", "sac:sbx", "td3:upslope"


def main(words: list[str]) -> None:
    """Run the chosen rows."""
    if not set(words) <= set(ROWS):
        sys.exit(f"Name some of {', '.join(ROWS)}.")
    pairs = [word.split(":") for word in words or ROWS]
    for _, library in pairs:
        peers.python_for(library)
    results = peers.on_a_core_each((f"hour-{agent}", library, 0) for agent, library in pairs)
    for (agent, library), x in zip(pairs, results, strict=True):
        cells = library, agent, *(f"{x[name]:,.0f}" for name in ("steps", "seconds", "value"))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
