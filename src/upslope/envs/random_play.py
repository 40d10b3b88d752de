"""Uniformly random legal actions."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from upslope.core.flaws import Inspector, refuse_flaws
from upslope.core.masks import MaskLayout
from upslope.core.rollout import View
from upslope.core.spaces import Leaf, Spaces
from upslope.envs.host import HostBatch, Stepped


def random_steps(
    spaces: Spaces, batch: HostBatch, view: View, seed: int
) -> Iterator[tuple[Any, Stepped, float]]:
    """The observation before each step on from `view`, the step, and its seconds."""
    noise, inspector = np.random.default_rng(seed), Inspector(spaces)
    layout, space = MaskLayout(spaces.action), spaces.action

    def draw(leaf: Leaf, mask: Any) -> Any:
        if leaf.kind == "box":
            return noise.uniform(-1, 1, (len(mask), *leaf.shape))
        legal = mask[:, layout.slices[leaf]]
        entries = np.split(legal + noise.random(legal.shape), leaf.counts.cumsum()[:-1], axis=1)
        return np.stack([x.argmax(1) for x in entries], 1).reshape(len(mask), *leaf.shape)

    made = np.zeros(batch.size, np.int64)
    while True:
        refuse_flaws(inspector.in_view(view), made)
        action = space.to_env(space.map(lambda leaf, mask=view.mask: draw(leaf, mask)))
        started = time.perf_counter()
        stepped = batch.step(action)
        seconds = time.perf_counter() - started
        made += stepped.real
        refuse_flaws(inspector.in_outcome(stepped.outcome), made)
        yield view.obs, stepped, seconds
        view = stepped.view
