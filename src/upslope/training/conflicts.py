"""The options of a run that its environment rules out."""

from upslope.core.errors import UpslopeError
from upslope.envs.spec import EnvSpec
from upslope.learning.addon import BonusAddon
from upslope.runners.ray.config import Layout
from upslope.training.run_config import RunConfig


def check_conflicts(config: RunConfig, env_spec: EnvSpec) -> None:
    """Raise if a config asks for what its environment, or the lack of one, rules out."""
    if config.is_offline or config.agent.is_offline:
        _check_offline(config)
    else:
        _check_online(config, env_spec)


def _evaluates(config: RunConfig) -> bool:
    return config.options.evaluates or config.has_own_evaluation


def _check_online(config: RunConfig, env_spec: EnvSpec) -> None:
    options, num_envs = config.options, config.agent.values()["num_envs"]
    advice = "or pass the environment's class or a factory."
    if env_spec.count and num_envs not in (None, env_spec.count):
        raise UpslopeError(
            f"num_envs={num_envs} conflicts with the environment given, which has "
            f"num_envs={env_spec.count} and is never cloned. Leave num_envs out, "
            + ("or set it where that is made, as in env_kwargs." if env_spec.make else advice)
        )
    if env_spec.compiled and options.compiled is False:
        raise UpslopeError("compiled=False cannot apply to a JAX environment. Leave it out.")
    if options.env_workers and not env_spec.factory:
        raise UpslopeError(
            "env_workers step Python environments, and this one runs compiled. Leave "
            "env_workers out, or set compiled=False to step a Gymnasium id in Python."
            if env_spec.compiled
            else f"env_workers cannot clone the environment given. Leave it out, {advice}"
        )
    if options.env_restarts and not env_spec.make:
        raise UpslopeError(
            "env_restarts builds Python environments again, and this one is compiled or an "
            f"instance. Leave it out, {advice}"
        )
    if env_spec.only_one:
        _require_one_env(config, env_spec.only_one)
    if (layout := config.layout) and env_spec.count:
        _require_ray_can_clone(layout, env_spec)
    episodic = [x.label for x in config.addons if isinstance(x, BonusAddon) and x.stored_fields]
    if episodic and layout and layout.lags:
        raise UpslopeError(
            f"{episodic[0]} follows each episode in the learner, which workers that lag do "
            "not wait for. Use Ray's mode sync, or kind='lifelong'."
        )
    if env_spec.is_borrowed and options.seeds > 1:
        raise UpslopeError(
            f"seeds={options.seeds} needs an environment for each seed, and an instance is "
            f"never cloned. Run one seed, {advice}"
        )
    if (
        env_spec.is_borrowed
        and _evaluates(config)
        and (config.eval_env is None or config.eval_env is config.env)
    ):
        raise UpslopeError(
            "Evaluating would disturb the training episodes, as an instance is never cloned. "
            f"Give a separate eval_env, {advice}"
        )


def _require_one_env(config: RunConfig, reason: str) -> None:
    """Each worker is a process of its own, and so can hold one environment."""
    options, most = config.options, max(1, config.processes)
    num_envs, is_here = config.agent.values()["num_envs"], not config.processes
    needs = {
        f"num_envs={num_envs}": num_envs not in (None, most),
        f"seeds={options.seeds}": is_here and options.seeds > 1,
        "eval_every": is_here and _evaluates(config) and config.eval_env is None,
        "tensorboard": is_here and set(options.tensorboard_details) - {"weights"},
    }
    for name in (name for name, is_needed in needs.items() if is_needed):
        raise UpslopeError(
            f"A process can hold only one instance of this environment: {reason}. But {name} "
            f"needs more. Leave it out to train with num_envs={most}, or if separate "
            "processes are independent, set env_workers and num_envs to the same number."
        )


def _require_ray_can_clone(layout: Layout, env_spec: EnvSpec) -> None:
    if env_spec.is_borrowed:
        raise UpslopeError(
            "An instance is never cloned, so it cannot go to Ray's workers. Pass the environment's "
            "class or a factory."
        )
    if layout.mode != "seeds" and layout.workers > 1:
        raise UpslopeError(
            f"A vector environment cannot be divided among {layout.workers} Ray workers. Pass the "
            "class or a factory of a single environment."
        )


def _check_offline(config: RunConfig) -> None:
    name, options = config.agent.name, config.options
    if not config.agent.is_offline:
        raise UpslopeError(
            f"{name} learns by trying actions, and from data alone it would trust actions that "
            "were never tried. Train iql or bc, or name an environment and pass these as data."
        )
    if not config.is_offline:
        raise UpslopeError(
            f"{name} learns from data alone. Give a data set in the environment's place, and the "
            "environment as eval_env. To go on in an environment, train auto with data and init."
        )
    given = {
        **{x: getattr(config, x) for x in ("env_kwargs", "reset_options")},
        **{x: getattr(options, x) for x in ("compiled", "env_workers", "env_restarts")},
        "Ray": options.ray,
    }
    for option in (x for x in given if given[x]):
        raise UpslopeError(f"{option} is for environments, and {name} steps none. Leave it out.")
    if config.eval_env is None and _evaluates(config):
        raise UpslopeError(
            "Evaluations in a run play an environment. Give eval_env, or afterwards estimate the "
            "policy's value with up.evaluate(policy, data)."
        )
