"""Named sets of settings for the one learner. Each lists what differs from Config's defaults."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "td3": {},
    "huber": {
        "loss": "huber",
        "buffer_size": 50_000,
        "warmup_steps": 1_000,
        "exploration_noise": 0.2,
        "eval_every": 1_000,
        "eval_episodes": 5,
    },
    "tiny": {
        "actor_hidden": (64,),
        "critic_hidden": (64, 64),
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
        "gamma": 0.98,
        "tau": 0.02,
        "batch_size": 32,
        "buffer_size": 30_000,
        "policy_delay": 10,
        "target_update": "every_update",
        "learning_starts": 60,
        # On raw Pendulum observations, so small an actor got stuck on 2 of 10 seeds.
        "normalize_observations": True,
        # Without it, the critics' values ran away on at least 9 of 60 seeds of Pendulum.
        "critic_layer_norm": True,
    },
    "compact": {
        "actor_hidden": (256, 128),
        "critic_hidden": (256, 128),
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
        "batch_size": 100,
        "warmup_steps": 1_000,
        "warmup_kind": "gaussian",
    },
    "ddpg": {"critics": 1, "target_noise": 0.0, "policy_delay": 1},
    "oparl": {
        "critics": 5,
        "critic_activation": "silu",
        "critic_init": "normal",
        "actor_objective": "min",
        "optimistic_actor": True,
    },
    "strong": {
        "critic_hidden": (128, 128, 128),
        "critic_atoms": 101,
        "normalize_rewards": True,
        "normalize_observations": True,
        "batch_norm": True,
        "weight_norm": True,
        "target_actor": False,
        "target_update": "every_update",
        "tau": 0.02,
        "actor_objective": "min",
        "actor_lr": 1e-3,
        "critic_lr": 1e-3,
        "final_lr_share": 0.3,
        "recency": 3.0,
        "stochastic_actor": True,
        "actor_deviation": 0.1,
        "warmup_hold": 32,
    },
}
PRESETS["legged"] = PRESETS["strong"] | {
    "num_envs": 64,
    "actor_hidden": (128, 128),
    "gamma": 0.97,
    "n_step": 3,
    "updates_per_step": 1 / 32,
    "buffer_size": 500_000,
    "warmup_hold": 4,
    "eval_every": 50_000,
    "eval_episodes": 64,
    "log_every": 10_000,
}

# Presets whose learning starts at a number of batches, whatever the batch size is set to.
LEARNING_STARTS_IN_BATCHES = {"compact": 10}


def longest_warmup(preset: str) -> int:
    return {"strong": 5_000, "legged": 10_000}.get(preset, 25_000)
