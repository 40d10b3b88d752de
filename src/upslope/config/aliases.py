"""Other libraries' names for our settings, for the hint in an error message."""

from collections.abc import Collection

from upslope.core.errors import UpslopeError, unknown_name

OTHER_LIBRARIES = {
    "action_noise": ["noise_scale"],
    "alpha": ["initial_temperature", "priority_alpha"],
    "batch_size": ["minibatch_size"],
    "buffer_size": ["replay_capacity"],
    "cg_damping": ["damping"],
    "ent_coef": ["entropy_weight", "initial_temperature"],
    "clip_range_vf": ["value_clip_range"],
    "exploration_final_eps": ["epsilon"],
    "exploration_fraction": ["epsilon"],
    "exploration_initial_eps": ["epsilon"],
    "gradient_steps": ["updates_per_step"],
    "learning_starts": ["warmup_steps"],
    "lr": ["learning_rate"],
    "n_envs": ["num_envs"],
    "n_epochs": ["epochs"],
    "n_step": ["return_steps"],
    "n_steps": ["rollout_steps"],
    "net_arch": ["hidden"],
    "normalize_advantage": ["normalize_advantages"],
    "policy_kwargs": ["hidden"],
    "policy_delay": ["actor_period_updates"],
    "sde_sample_freq": ["noise_hold_steps"],
    "target_update_interval": ["target_period_updates"],
    "target_policy_noise": ["target_noise"],
    "tensorboard_log": ["tensorboard"],
    "total_timesteps": ["steps"],
    "train_freq": ["updates_per_step"],
    "use_sde": ["noise_hold_steps"],
    "vf_coef": ["value_weight"],
}
"""Names from other libraries, for which the nearest spelling would be the wrong setting."""


def unknown_setting(kind: str, name: str, known: Collection[str]) -> UpslopeError:
    """The error for an unknown setting, which suggests ours for the same idea or the nearest."""
    if ours := [x for x in OTHER_LIBRARIES.get(name, ()) if x in known]:
        return UpslopeError(f"Unknown {kind} {name!r}. Did you mean {ours[0]!r}?")
    return unknown_name(kind, name, known)
