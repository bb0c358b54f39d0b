"""The learner's update in C++, for the CPU. It works in the memory of the learner's own tensors."""

from typing import NamedTuple

from td3_serve._observation import Floats
from td3_train import _update
from td3_train._actor.trained import ACTORS
from td3_train._arrays import Rows
from td3_train._data.experience import Experience
from td3_train._learn.executor import CLASSIC, Executor
from td3_train._learn.learner import Batch, Learner
from td3_train._learn.threads import FreeCores


class Group(NamedTuple):
    """Networks that one optimiser moves. Their tensors are stacked."""

    count: int  # type: ignore[assignment]
    widths: list[int]
    activation: str
    rate: float
    # For each weight and bias: its values, Adam's two moments, and its target if any.
    tensors: list[tuple[Floats | None, ...]]
    steps: Floats


class NativeExecutor(Executor):
    name = "C++"
    supports = CLASSIC
    supports_asymmetry = False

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
        self._cores = FreeCores()
        self._executor = _update.Executor(settings, critics, actors, instruction_set)

    def _descend(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        """As `Learner.descend`."""
        learner = self.learner
        columns = batch.inputs, batch.actions, batch.returns, batch.next_inputs, batch.discounts
        critic, q_value, actors = self._executor.descend(
            columns,
            noise,
            learner.members,
            actors_turn,
            learner.config.threads or self._cores.count(),
        )
        learner.loss_log.note_numbers(critic, q_value, *actors)

    def act(self, which: str, inputs: Rows) -> Rows:
        if len(inputs) > 1:
            return super().act(which, inputs)
        return self._executor.act(which == "optimistic", inputs)[None]
