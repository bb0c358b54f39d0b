"""The learner's own update, traced and compiled for the CPU."""

import copy
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from td3_train._arrays import Rows
from td3_train._config.schema import Config, planned_updates
from td3_train._data.experience import Experience
from td3_train._learn.compiler import Compiled, compile_function
from td3_train._learn.executor import Executor
from td3_train._learn.learner import Batch, Learner
from td3_train._learn.products import fastest_product
from td3_train._learn.threads import torch_threads

# Compiling takes as long as some thousands of eager updates. A loop of one's own seldom says how
# long it will run, so the first are always eager. Neither depends on the cache, so runs repeat.
_WORTH_COMPILING, _EAGER_AT_FIRST = 8000, 500
# Each takes a compilation, and `choose_critics` may be called with ever new members.
_MOST_CHOICES = 2


def is_worth_compiling(config: Config) -> bool:
    return config.executor == "compiled" or planned_updates(config) >= _WORTH_COMPILING


class CompiledExecutor(Executor):
    name = "compiled"

    def __init__(self, learner: Learner, experience: Experience) -> None:
        super().__init__(learner, experience)
        config = learner.config
        self._from: float = 0 if config.executor == "compiled" else _EAGER_AT_FIRST
        # A single value needs all of float32: it is large beside the differences between actions.
        self.product = fastest_product(may_round=config.critic_atoms > 1)
        self._live = learner.changing_tensors()
        self._inputs: list[Tensor] = []
        self._batch: list[Rows] = []
        # By the choice of critics: the update without the actors' turn, and with it.
        self._updates: dict[tuple[int, ...], list[Compiled]] = {}

    def _descend(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        with torch_threads(self.learner.config.threads or 1):
            self._run(batch, noise, actors_turn)

    def _run(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        """As `Learner.descend`."""
        learner = self.learner
        is_ours = learner.updates >= self._from and len(noise) == learner.config.batch_size
        if not (
            is_ours and (both := self._updates.get(learner.members) or self._prepare(batch, noise))
        ):
            return super()._descend(batch, noise, actors_turn)
        for own, given in zip(self._batch, (*batch.given(), noise), strict=True):
            own[...] = given
        both[actors_turn](self._inputs)

    @torch.inference_mode(False)
    def _prepare(self, batch: Batch, noise: Rows) -> list[Compiled]:
        if len(self._updates) == _MOST_CHOICES:
            return []
        self._batch = self._batch or [np.array(each, order="C") for each in (*batch.given(), noise)]
        self._inputs = [
            *(each.detach() for each in self._live),
            *map(torch.from_numpy, self._batch),
        ]
        notices = ["Compiling the update for this processor. It takes a minute, once"]
        try:
            self._updates[self.learner.members] = both = [
                compile_function(
                    self._of_tensors(actors_turn),
                    self._inputs,
                    self.product,
                    lambda: notices and self.say(notices.pop()),
                )
                for actors_turn in (False, True)
            ]
        except Exception as error:  # most often, there is no C++ compiler
            cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:200]
            warnings.warn(
                f"the update could not be compiled, and stays in eager torch, which is several "
                f"times slower ({cause})",
                stacklevel=2,
            )
            self._from = np.inf
            return []
        return both

    def _of_tensors(self, actors_turn: bool) -> Callable[..., Tensor]:
        def function(*inputs: Tensor) -> Tensor:
            *batch, noise = inputs[len(self._live) :]
            stand_ins = {
                id(live): given.detach().requires_grad_(live.requires_grad)
                for live, given in zip(self._live, inputs, strict=False)
            }
            copy.deepcopy(self.learner, stand_ins).descend(Batch(*batch), noise, actors_turn)
            return noise.new_zeros(())  # a graph needs a result

        return function
