"""Every setting, with its type, range and default. docs/settings.md explains each."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    model_validator,
)

from td3_train._config.presets import longest_warmup


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _as_list(value: Any) -> Any:
    """One value stands for a list of one, and text may list several between commas."""
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    return [value] if np.isscalar(value) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _dotted(table: Mapping[Any, Any]) -> dict[str, Any]:
    """Nested tables as one, with keys such as `arm.wrist`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = _dotted(value) if isinstance(value, Mapping) else {"": value}
        flat |= {f"{key}.{name}" if name else str(key): each for name, each in inner.items()}
    return flat


def _as_range(value: Any) -> Any:
    """One number stands for a range of only that."""
    ends = _as_list(value)
    if not isinstance(ends, list | tuple):
        return ends
    if any(isinstance(end, float) and end % 1 for end in ends):
        raise ValueError("it counts whole steps of the env, so 20 ms at 50 Hz is 1")
    if len(ends) not in (1, 2):
        raise ValueError("it is one number of steps, or the least and the most")
    return [ends[0], ends[-1]]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _off_as_zero(value: Any) -> Any:
    value = _lower_case(value)
    return 0 if value is False or value in (None, "off", "none", math.inf) else value


def _auto_as_none(value: Any) -> Any:
    return None if isinstance(value, str) and _lower_case(value) == "auto" else value


_Auto = BeforeValidator(_auto_as_none)
_Word = BeforeValidator(_lower_case)
_List = BeforeValidator(_as_list)
Real = Annotated[float, BeforeValidator(_not_a_truth_value)]
Whole = Annotated[int, BeforeValidator(_not_a_truth_value)]
Count = Annotated[Whole, Field(ge=0, lt=2**63)]
PositiveCount = Annotated[Whole, Field(ge=1, lt=2**63)]
Positive = Annotated[Real, Field(gt=0)]
NotNegative = Annotated[Real, Field(ge=0)]
Widths = Annotated[tuple[Annotated[Whole, Field(ge=1, le=8192)], ...], Field(max_length=16), _List]
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _List]
Terms = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1), _List]
ActionKind = Literal[
    "joint_position", "joint_velocity", "joint_torque", "delta", "gripper", "unknown"
]
ActionKinds = Annotated[tuple[ActionKind, ...], Field(min_length=1), _List]
Reals = Annotated[tuple[Real, ...], Field(min_length=1), _List]
_Values = TypeVar("_Values")
# For all the actions in their order, or by the terms of a Dict or Tuple.
ByTerm = Annotated[
    Annotated[_Values, Tag("list")]
    | Annotated[dict[str, _Values], BeforeValidator(_dotted), Tag("table")],
    Discriminator(lambda value: "table" if isinstance(value, Mapping) else "list"),
]
Delay = Annotated[Whole, Field(ge=0, le=1000)]
Deviations = Annotated[
    Annotated[NotNegative, Tag("number")]
    | Annotated[dict[str, NotNegative], BeforeValidator(_dotted), Tag("table")],
    Discriminator(lambda value: "table" if isinstance(value, Mapping) else "number"),
]
Activation = Annotated[Literal["relu", "tanh", "elu", "silu"], _Word]


# A categorical critic's atoms lie between minus this and this.
VALUE_LIMIT = 5.0


class Config(BaseModel):
    """The settings of a run. The defaults are the `td3` preset."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    preset: str = "td3"
    env: str | None = None
    env_kwargs: dict[str, JsonValue] = {}
    num_envs: Annotated[Whole, Field(ge=1, le=100_000)] = 1
    steps: PositiveCount = 1_000_000
    max_episode_steps: Annotated[Count | Literal["auto"], BeforeValidator(_off_as_zero)] = "auto"
    seed: Count = 0
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), _Word] = "auto"
    executor: Annotated[Literal["auto", "torch", "compiled"], _Word] = "auto"
    threads: Annotated[Annotated[Whole, Field(ge=1, le=1024)] | None, _Auto] = None

    # What there is to start from
    init: Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_path_as_text)] = (
        None
    )
    offline: bool = False
    actor_starts: Annotated[Count | None, _Auto] = None
    bc_weight: Annotated[NotNegative | None, _Auto] = None
    logged_share: Annotated[Real, Field(ge=0, lt=1)] = 0.5
    her: bool = False

    # Workers
    workers: Annotated[Whole, Field(ge=0, le=10_000)] = 0
    worker_steps: Annotated[Whole, Field(ge=1, le=10_000)] = 16
    worker_cpus: Annotated[Whole, Field(ge=0, le=1024)] = 0

    # Networks
    actor_hidden: Widths = (256, 256)
    actor_activation: Activation = "relu"
    critic_hidden: Widths = (256, 256)
    critic_activation: Activation = "relu"
    critic_init: Annotated[Literal["uniform", "normal"], _Word] = "uniform"
    critic_layer_norm: bool = False
    critic_atoms: Annotated[Whole, Field(ge=1, le=1024)] = 1
    batch_norm: bool = False
    weight_norm: bool = False
    stochastic_actor: bool = False
    critics: Annotated[Whole, Field(ge=1, le=256)] = 2
    critic_members: Annotated[tuple[Count, ...], Field(min_length=1), _List] | None = None

    # The update
    gamma: Annotated[Real, Field(ge=0, le=1)] = 0.99
    n_step: Annotated[Whole, Field(ge=1, le=1000)] = 1
    reward_scale: Annotated[Positive | None, _Auto] = None
    normalize_rewards: bool = False
    loss: Annotated[Literal["squared", "huber"], _Word] = "squared"
    target_noise: NotNegative = 0.2
    target_noise_clip: NotNegative = 0.5
    policy_delay: PositiveCount = 2
    actor_objective: Annotated[Literal["first", "min"], _Word] = "first"
    saturation_penalty: NotNegative = 0.0
    target_actor: bool = True
    tau: Annotated[Real, Field(gt=0, le=1)] = 0.005
    target_update: Annotated[Literal["with_actor", "every_update"], _Word] = "with_actor"
    actor_lr: Positive = 3e-4
    critic_lr: Positive = 3e-4
    final_lr_share: Annotated[Real, Field(ge=0, le=1)] = 1.0
    lr_decay_updates: PositiveCount | None = None
    batch_size: Annotated[Whole, Field(ge=1, le=1 << 20)] = 256
    buffer_size: PositiveCount = 1_000_000
    recency: Annotated[Real, Field(ge=0, le=100)] = 0.0
    updates_per_step: Annotated[Real, Field(gt=0, le=10_000)] = 1.0
    learning_starts: Annotated[Count | None, _Auto] = None

    # Exploration
    exploration_noise: NotNegative = 0.1
    actor_deviation: Annotated[Real, Field(gt=0, le=0.45)] = 0.15
    noise_kind: Annotated[Literal["gaussian", "ou"], _Word] = "gaussian"
    ou_theta: NotNegative = 0.15
    ou_dt: Positive = 0.01
    warmup_steps: Count | None = None
    warmup_kind: Annotated[Literal["uniform", "gaussian"], _Word] = "uniform"
    warmup_noise: NotNegative = 0.1
    warmup_hold: Annotated[Whole, Field(ge=1, le=10_000)] = 1
    optimistic_actor: bool = False
    optimistic_reset: PositiveCount = 2_000

    # For a real robot
    action_smoothness: NotNegative = 0.0
    action_delay: Annotated[tuple[Delay, Delay], BeforeValidator(_as_range)] = (0, 0)
    observation_noise: Deviations = 0.0

    # What the actor sees, and what the contract says
    actor_observations: Terms | None = None
    critic_observations: Terms | None = None
    normalize_observations: Annotated[bool | None, _Auto] = None
    observation_min_std: Annotated[NotNegative | None, _Auto] = None
    observation_clip: Positive = 10.0
    history: Annotated[Whole, Field(ge=1, le=256)] = 1
    previous_action: bool = False
    observation_names: Names | None = None
    action_names: ByTerm[Names] | None = None
    action_kinds: ByTerm[ActionKinds] | None = None
    action_low: ByTerm[Reals] | None = None
    action_high: ByTerm[Reals] | None = None
    safe_action: ByTerm[Reals] | None = None
    period: Positive | None = None

    # The run
    eval_every: PositiveCount = 5_000
    eval_episodes: Count = 10
    eval_max_steps: PositiveCount = 10_000
    best_by: Annotated[str, Field(pattern=r"^-?[^-]")] = "return"
    log_every: PositiveCount = 1_000
    checkpoint_every: PositiveCount = 10_000
    replay_episode: bool = True

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        members = self.critic_members or ()
        if len(set(members)) != len(members) or any(m >= self.critics for m in members):
            raise ValueError(f"critic_members must be distinct, from 0 to {self.critics - 1}")
        if self.buffer_size < self.batch_size:
            raise ValueError(f"buffer_size must be at least batch_size, which is {self.batch_size}")
        if self.noise_kind == "ou" and self.ou_theta * self.ou_dt > 1:
            raise ValueError("ou_theta times ou_dt must be at most 1, or the noise overshoots")
        if self.action_delay[0] > self.action_delay[1]:
            raise ValueError("action_delay is the least delay and then the most, in steps")
        self._refuse_conflicts()
        return self

    def _refuse_conflicts(self) -> None:
        """Pairs of settings of which one would have no effect, or a wrong one."""
        has_atoms = self.critic_atoms > 1
        conflicts = {
            "loss = huber is for critics that give one value, so it needs critic_atoms = 1": (
                has_atoms and self.loss == "huber"
            ),
            f"critic_atoms lie from {-VALUE_LIMIT:g} to {VALUE_LIMIT:g}, so they need "
            "normalize_rewards = true, or a reward_scale that keeps the values there": (
                has_atoms and not (self.normalize_rewards or self.reward_scale)
            ),
            "an offline run steps no env, so it has no workers": self.offline and self.workers,
            "batch_norm needs a batch_size of at least 2": self.batch_norm and self.batch_size == 1,
            "normalize_rewards would undo reward_scale. Give only one of them": (
                self.normalize_rewards and self.reward_scale
            ),
        }
        for reason in (reason for reason, applies in conflicts.items() if applies):
            raise ValueError(reason)


def without_effect(config: Config) -> dict[str, str]:
    """The settings that others switch off, each with the reason. They must not be given."""
    reasons = {}
    if config.stochastic_actor:
        names = ["exploration_noise", "noise_kind", "ou_theta", "ou_dt", "target_noise_clip"]
        for name in names + ["target_noise"] * (config.target_noise != 0):
            reasons[name] = (
                f"a stochastic_actor learns its own noise, which actor_deviation sets, so {name} "
                "needs stochastic_actor = false"
            )
    else:
        reasons["actor_deviation"] = (
            "actor_deviation needs stochastic_actor = true. Other actors have exploration_noise"
        )
    if config.final_lr_share == 1:
        reasons["lr_decay_updates"] = (
            "lr_decay_updates needs a final_lr_share below 1, or the learning rates do not fall"
        )
    return reasons


def keeps_successors(config: Config) -> bool:
    """Whether the buffer needs the observation one step on, beside the one `n_step` on."""
    return config.action_smoothness > 0 and config.n_step > 1


def warmup(config: Config, longest: int | None = None) -> int:
    """Steps before learning, of random actions unless there is an `init`: as set, or else
    the preset's, cut to a tenth of a shorter run.
    """
    longest = 0 if config.offline else longest or longest_warmup(config.preset)
    return min(longest, config.steps // 10) if config.warmup_steps is None else config.warmup_steps


def first_update(config: Config) -> int:
    """Transitions before learning starts."""
    return warmup(config) if config.learning_starts is None else config.learning_starts


def planned_updates(config: Config) -> int:
    if config.offline:
        return config.steps
    return max(round((config.steps - first_update(config)) * config.updates_per_step), 1)


def critics_alone(config: Config) -> int:
    """Updates before the actor's first. A new critic's gradient would ruin a good actor."""
    usual = min(planned_updates(config) // 4, 10_000) if config.init else 0
    return usual if config.actor_starts is None else config.actor_starts


def cloning_weight(config: Config) -> float:
    """TD3+BC weighs the value by 2.5, which is the same as weighing the distance by this.

    A given actor needs it too: its critics have only seen actions that are close to its own.
    """
    usual = 0.4 if config.offline or config.init else 0
    return usual if config.bc_weight is None else config.bc_weight


# These take "auto" for None.
AUTOMATIC = frozenset(n for n, field in Config.model_fields.items() if _Auto in field.metadata)

# These change how a run is carried out, and not what is learnt.
INCIDENTAL = frozenset(
    {"device", "executor", "threads", "worker_cpus", "log_every", "checkpoint_every"}
)

# These only describe the policy, so they may change when training is over.
DESCRIPTIVE = frozenset(
    {"observation_names", "action_names", "action_kinds", "period", "safe_action"}
)

# These shape the networks or what the buffer holds, so a resumed run cannot change them.
FIXED_AT_START = frozenset(
    {
        *("preset", "seed", "env_kwargs", "actor_hidden", "actor_activation", "critic_hidden"),
        *("critic_activation", "critic_init", "critics", "optimistic_actor", "gamma", "n_step"),
        *("buffer_size", "normalize_observations", "observation_clip", "history"),
        *("previous_action", "action_low", "action_high", "critic_layer_norm"),
        *("actor_observations", "critic_observations", "observation_min_std"),
        *("critic_atoms", "batch_norm", "weight_norm", "stochastic_actor", "normalize_rewards"),
        *("target_actor", "init", "her"),
    }
)

# For a stored run that lacks a setting: the value by which it was trained, unless that is the
# default above. A preset has no say in it.
BEFORE_THE_SETTING: dict[str, JsonValue] = {
    "observation_min_std": 0.0,
    "actor_observations": ["*"],
    "max_episode_steps": 0,
    "logged_share": 0.0,
}
