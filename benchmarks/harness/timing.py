"""How a contender is timed. Libraries are imported late, since each process has only one."""

import importlib
import os
import resource
import time
from typing import Any


def marked_run(agent: Any, env: Any, steps: int, seed: int, **how: Any) -> list[tuple[int, float]]:
    """The steps and the time at each report of a call of `train`."""
    import upslope as up

    marks: list[tuple[int, float]] = []
    up.train(
        agent,
        env,
        steps=steps,
        seed=seed,
        callback=lambda row: marks.append((row["steps"], time.perf_counter())),
        progress=False,
        **how,
    )
    return marks


def timed_run(
    agent: Any, env: Any, steps: int, seed: int, *, skip: int = 0, **how: Any
) -> dict[str, float]:
    """A run, by default not `compiled`, timed from its first report past `skip` steps."""
    marks = marked_run(agent, env, steps, seed, **{"compiled": False, **how})
    marks = [mark for mark in marks if mark[0] > skip]
    speed = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
    return {"value": speed, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def timed_learning(model: Any, warm_up: int, steps: int) -> dict[str, float]:
    """The speed of a Stable-Baselines3 model, once it has compiled or warmed up."""
    model.learn(warm_up)
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return {"value": steps / (time.perf_counter() - started)}


def timed_rejax(
    kind: str, steps: int, seed: int, *, seeds: int = 1, networks: Any = None, **settings: Any
) -> dict[str, float]:
    """The speed of a rejax agent, compiled beforehand and with evaluation switched off."""
    import jax
    import rejax

    agent = getattr(rejax, kind).create(
        total_timesteps=steps, eval_freq=steps, skip_initial_evaluation=True, **settings
    )
    key = jax.random.PRNGKey(seed)
    train = agent.replace(eval_callback=lambda *_: 0.0, **networks or {}).train
    if seeds > 1:
        train, key = jax.vmap(train), jax.random.split(key, seeds)
    program = jax.jit(train).lower(key).compile()
    started = time.perf_counter()
    jax.block_until_ready(program(key))
    return {"value": seeds * steps / (time.perf_counter() - started)}


def has_our_settings() -> bool:
    """Whether a peer is to take upslope's preset, which tells code from tuning."""
    return os.environ.get("BENCHMARK_SETTINGS") == "preset"


def baselines(library: str) -> Any:
    """The module of "sbx", or of "sb3-N" on N threads."""
    if library == "sbx":
        return importlib.import_module("sbx")
    importlib.import_module("torch").set_num_threads(int(library.removeprefix("sb3-")))
    return importlib.import_module("stable_baselines3")
