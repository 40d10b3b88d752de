"""Random spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

LEAVES = [
    spaces.Box(-1, 1, ()),
    spaces.Box(np.array([0, -5.0]), np.array([0.1, 100.0]), dtype=np.float64),
    spaces.Box(-np.inf, np.inf, (2, 2)),
    spaces.Box(2, np.inf, (1,)),
    spaces.Box(0.5, 0.5, (1,)),
    spaces.Box(-3, 7, (2,), np.int64),
    spaces.Box(0, 255, (3,), np.uint8),
    spaces.Discrete(1),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(4, dtype=np.int32),
    spaces.MultiDiscrete([[2], [3]], start=[[5], [-2]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary((2, 2)),
]
KEYS = ["b", "a", "a/b", "_T0_", "0", "10", "", "ключ", "code"]


def _containers(children):
    pairs = st.one_of(
        st.dictionaries(st.sampled_from(KEYS), children, max_size=3),
        st.dictionaries(st.integers(0, 12), children, max_size=3),
    )
    return st.one_of(
        st.lists(children, max_size=3).map(spaces.Tuple),
        pairs.map(lambda items: spaces.Dict(list(items.items()))),
    )


any_space = st.recursive(st.sampled_from(LEAVES), _containers, max_leaves=6).filter(
    lambda space: spaces.flatdim(space) > 0
)

EVERY_KIND = spaces.Dict(
    [
        ("z", spaces.Tuple(LEAVES[:11])),
        ("a/b", spaces.Dict([(2, LEAVES[11]), (1, spaces.Dict())])),
        ("a", spaces.Dict(b=spaces.Tuple([spaces.Tuple([]), LEAVES[12]]))),
    ]
)
