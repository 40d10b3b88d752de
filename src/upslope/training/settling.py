"""Filling in what a run's config leaves automatic, once its environment is known."""

import dataclasses
import math

from upslope.config.agent_config import AgentConfig
from upslope.config.fields import Config
from upslope.core.errors import UpslopeError
from upslope.data.dataset import contents_of
from upslope.envs.spec import EnvSpec
from upslope.training.auto import DEFAULT_STEPS, GAME_STEPS, OFFLINE_STEPS, Auto, Choice
from upslope.training.conflicts import check_conflicts
from upslope.training.games import check_game
from upslope.training.presets import tuned_for
from upslope.training.run_config import RunConfig
from upslope.training.run_options import EVAL_OPTIONS, RunOptions

_EVAL_SHARE = 0.2
_AUTOMATIC_SIZES = "num_envs", "rollout_steps", "replay_capacity"


def chosen(config: RunConfig, env_spec: EnvSpec, init: AgentConfig | None = None) -> RunConfig:
    """The config with "auto" replaced by its choice. `init` is the initial policy's agent."""
    if not isinstance(config.agent, Auto):
        return config
    steps = _steps_or(config.options, DEFAULT_STEPS)
    has_rewards = None if config.data is None else contents_of(config.data).has_rewards
    if config.is_offline:
        steps = _steps_or(config.options, OFFLINE_STEPS)
        choice = config.agent.choose_offline(has_rewards=bool(has_rewards))
    elif config.game and not init:
        steps = _steps_or(config.options, GAME_STEPS)
        choice = config.agent.choose_for_games(env_spec.spaces)
    elif init and not init.is_offline:
        sizes = dict.fromkeys(init.values().keys() & _AUTOMATIC_SIZES)
        choice = config.agent.applied_to(
            Choice(init.changed(**sizes), "it trained the init policy")
        )
    else:
        choice = config.agent.choose(
            env_spec.spaces,
            steps,
            compiled=bool(env_spec.compiled),
            addons=config.addons,
            has_rewards=has_rewards,
            needs_actor=init is not None or bool(env_spec.critic_only),
        )
    options = dataclasses.replace(config.options, steps=steps)
    evaluates = config.evaluates or bool(config.game and not options.evaluates)
    return dataclasses.replace(
        config, agent=choice.agent, reason=choice.reason, options=options, evaluates=evaluates
    )


def settled(config: RunConfig, env_spec: EnvSpec, *, is_new: bool = True) -> RunConfig:
    """The config with every automatic value filled in. Raises if the environment rules it out."""
    check_game(config, env_spec.game)
    check_conflicts(config, env_spec)
    agent = (_for_workers(config, env_spec) if is_new else config.agent).resolved(
        max(1, config.processes) if env_spec.only_one else env_spec.count,
        frame_stack=env_spec.frame_stack,
        observation_bytes=env_spec.spaces.observation.stored_bytes,
    )
    if hidden := [x for x in env_spec.critic_only if x not in agent.values()["ignore"]]:
        agent = agent.changed(
            critic_only=[*dict.fromkeys([*agent.values()["critic_only"], *hidden])]
        )
    if (config.options.env_workers or 0) > (num_envs := agent.values().get("num_envs", 0)):
        raise UpslopeError(
            f"env_workers={config.options.env_workers} is more than num_envs={num_envs}, "
            "and each worker needs an environment. Lower one or raise the other."
        )
    steps = _steps(config)
    by_default = config.wants_evaluations and not config.has_own_evaluation
    by_default &= _has_spare_env(config, env_spec)
    needs_interval = (config.has_own_evaluation or by_default) and not config.options.evaluates
    minutes = config.options.minutes
    share = _EVAL_SHARE if by_default and not env_spec.compiled else None
    options = dataclasses.replace(
        config.options,
        steps=steps,
        compiled=env_spec.compiled is not None,
        eval_every=max(1, steps // 10)
        if needs_interval and steps and not minutes
        else config.options.eval_every,
        eval_minutes=minutes / 10 if needs_interval and minutes else config.options.eval_minutes,
        eval_share=config.options.eval_share or share,
    )
    return dataclasses.replace(config, agent=agent, options=options)


def refuse_unused(config: RunConfig, *, has_folder: bool) -> None:
    """Raise for a setting that would silently do nothing. The config must be `settled`."""
    for settings in (config.agent, *config.addons):
        if isinstance(settings, Config):
            settings.refuse_unused()
    defaults = {field.name: field.default for field in config.agent.fields()}
    has_rewards = config.data is not None and contents_of(config.data).has_rewards
    for name in () if has_rewards else config.agent.member.data_settings:
        if config.agent.values()[name] != defaults[name]:
            raise UpslopeError(
                f"{name} has no effect without data that have rewards. Give data, or leave "
                f"{name} out."
            )
    if config.options.checkpoint_every and not has_folder:
        raise UpslopeError("checkpoint_every has no effect without a folder. Name one with out=.")
    is_team = config.agent.member is not config.agent  # Its best member is found by evaluating.
    for name in () if config.options.evaluates or is_team else EVAL_OPTIONS:
        if getattr(config.options, name) != getattr(RunOptions, name):
            raise UpslopeError(
                f"{name} is for evaluations, and this run has none. Set eval_every too, or "
                f"leave {name} out."
            )


def _has_spare_env(config: RunConfig, env_spec: EnvSpec) -> bool:
    is_clonable = not (env_spec.is_borrowed or config.is_offline)
    return is_clonable and bool(config.processes or not env_spec.only_one)


def _for_workers(config: RunConfig, env_spec: EnvSpec) -> AgentConfig:
    """An automatic `num_envs` is multiplied until each worker has an environment."""
    if not (layout := config.layout) or layout.mode == "seeds":
        return config.agent
    agent = config.agent.for_lagging_workers() if layout.lags else config.agent
    if agent.values()["num_envs"] or env_spec.count or env_spec.only_one:
        return agent
    usual = agent.resolved(None).values()["num_envs"]
    return agent.changed(num_envs=usual * math.ceil(layout.workers / usual))


def _steps_or(options: RunOptions, default: int) -> int | None:
    """The budget of steps, which is `default` only if no budget of either kind is given."""
    return options.steps or (None if options.minutes else default)


def _steps(config: RunConfig) -> int | None:
    if config.options.steps or config.options.minutes:
        return config.options.steps
    if config.is_offline:
        return OFFLINE_STEPS
    if not (tuned := tuned_for(config.agent.name, config.env, config.env_kwargs)):
        raise UpslopeError(
            f"There is no {config.agent.name} preset for this environment, so say how long to "
            "train: steps=200_000, or --steps 2e5; or minutes=10."
        )
    return tuned.steps
