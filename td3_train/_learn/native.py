"""The learner's update in C++, for the CPU. It works in the memory of the learner's own tensors."""

import math
from typing import Any, NamedTuple

import torch

from td3_serve._shared.observation import Floats
from td3_train import _update
from td3_train._actor.trained import ACTORS
from td3_train._arrays import Rows
from td3_train._config.schema import Config, cloning_weight
from td3_train._data.experience import Experience
from td3_train._envs.interface import Interface
from td3_train._learn.compiled import CompiledParts
from td3_train._learn.executor import Executor
from td3_train._learn.learner import Batch, Learner
from td3_train._learn.threads import FreeCores, torch_threads

# These take effect before a batch reaches an executor, or only through another setting. Any
# other counts as unsupported until it is named below, so that a new one cannot be ignored.
_OUTSIDE = frozenset(
    {
        *("preset", "env", "env_kwargs", "num_envs", "steps", "seed", "device", "executor"),
        *("workers", "worker_steps", "worker_cpus", "gamma", "n_step", "buffer_size"),
        *("updates_per_step", "learning_starts", "policy_delay", "optimistic_reset", "critic_init"),
        *("exploration_noise", "noise_kind", "ou_theta", "ou_dt", "warmup_steps", "warmup_kind"),
        *("warmup_noise", "actor_observations", "critic_observations", "normalize_observations"),
        *("observation_min_std", "observation_clip", "history", "previous_action"),
        *("observation_names", "action_names", "action_kinds", "action_low", "action_high"),
        *("safe_action", "period", "eval_every", "eval_episodes", "eval_max_steps", "best_by"),
        *("log_every", "checkpoint_every", "replay_episode", "max_episode_steps"),
        *("normalize_rewards", "recency", "warmup_hold", "lr_decay_updates", "actor_deviation"),
        *("action_delay", "init", "offline", "actor_starts", "logged_share", "her"),
    }
)
_ACTIVATIONS = ("relu", "tanh", "elu", "silu")
# Classic TD3's settings, with their supported values, or None for any.
CLASSIC: dict[str, tuple[Any, ...] | None] = {
    **dict.fromkeys(("threads", "batch_size", "actor_hidden", "critic_hidden", "critics")),
    **dict.fromkeys(("critic_members", "critic_layer_norm", "optimistic_actor", "reward_scale")),
    **dict.fromkeys(("target_noise", "target_noise_clip", "tau", "actor_lr", "critic_lr")),
    "bc_weight": None,  # the actors' turn is then the learner's own
    "actor_activation": _ACTIVATIONS,
    "critic_activation": _ACTIVATIONS,
    "loss": ("squared", "huber"),
    "actor_objective": ("first", "min"),
    "target_update": ("with_actor", "every_update"),
}


def lacks(config: Config, interface: Interface) -> list[str]:
    """What it would get wrong. A setting that it does not know may only have its default."""
    lacking = []
    for name, value in config:
        values = CLASSIC.get(name, (type(config).model_fields[name].default,))
        if name not in _OUTSIDE and values is not None and value not in values:
            lacking.append(f"{name} = {value!r}")
    if cloning_weight(config) and config.target_update == "every_update":
        lacking.append("bc_weight, with targets that move on every update")
    if interface.is_asymmetric:
        lacking.append("critics that see other observations than the actor")
    return lacking


class Group(NamedTuple):
    """Networks that one optimiser moves. Their tensors are stacked."""

    count: int  # type: ignore[assignment]
    widths: list[int]
    activation: str
    rate: float
    # For each weight and bias: its values, Adam's two moments, and its target if any.
    tensors: list[tuple[Floats | None, ...]]
    steps: Floats


def _actors_turn(learner: Learner, batch: Batch, noise: torch.Tensor) -> None:
    learner.learn_actions(batch, noise)
    learner.move_targets(True)


class NativeExecutor(Executor):
    name = "C++"

    def __init__(self, learner: Learner, experience: Experience, instruction_set: str = "") -> None:
        super().__init__(learner, experience)
        config = learner.config
        arrays = self._arrays
        kinds = "{}", "adam.{}.exp_avg", "adam.{}.exp_avg_sq", "target_{}"

        def tensors(owner: str) -> tuple[list[tuple[Floats | None, ...]], Floats]:
            names = (name for name in arrays if name.startswith(f"{owner}."))
            each = [tuple(arrays.get(kind.format(name)) for kind in kinds) for name in names]
            return each, learner.optimizers[owner].steps.numpy()

        inputs, actions = learner.actor.layers[0][0].shape[1], len(learner.actor.layers[-1][1])
        widths = [inputs + actions, *config.critic_hidden, 1]
        critics = Group(
            config.critics, widths, config.critic_activation, config.critic_lr, *tensors("critics")
        )
        widths = [inputs, *config.actor_hidden, actions]
        actors = [
            Group(1, widths, config.actor_activation, config.actor_lr, *tensors(owner))
            for owner in list(ACTORS.values())[: 1 + config.optimistic_actor]
        ]
        settings = config.model_copy(update={"reward_scale": config.reward_scale or 1})
        self._cores, self._compiled = FreeCores(), CompiledParts(learner, [_actors_turn])
        self._executor = _update.Executor(settings, critics, actors, instruction_set)

    def _descend(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        """As `Learner.descend`."""
        learner = self.learner
        columns = batch.inputs, batch.actions, batch.returns, batch.next_inputs, batch.discounts
        in_torch = actors_turn and cloning_weight(learner.config) > 0
        critic, q_value, actors = self._executor.descend(
            columns,
            noise,
            learner.members,
            actors_turn and not in_torch,
            learner.config.threads or self._cores.count(),
        )
        if in_torch and math.isfinite(critic):
            actors = self._in_torch(batch, noise)
        learner.loss_log.note_numbers(critic, q_value, *actors)

    @torch.inference_mode(False)
    def _in_torch(self, batch: Batch, noise: Rows) -> list[float]:
        """The actors' turn, with a loss that C++ does not know. Gives their losses."""
        learner, put = self.learner, self._device.put
        with torch_threads(learner.config.threads or 1):
            if not self._compiled.run(0, batch, noise, self.say):
                _actors_turn(learner, Batch(*map(put, batch.given())), put(noise))
        return learner.loss_log.take_actors()[: 1 + learner.config.optimistic_actor]

    def act(self, which: str, inputs: Rows) -> Rows:
        if len(inputs) > 1:
            return super().act(which, inputs)
        return self._executor.act(which == "optimistic", inputs)[None]
