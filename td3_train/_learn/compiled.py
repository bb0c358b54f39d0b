"""The learner's own update, traced and compiled for the CPU."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial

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

Part = Callable[[Learner, Batch, Tensor], None]


def is_worth_compiling(config: Config) -> bool:
    return config.executor == "compiled" or planned_updates(config) >= _WORTH_COMPILING


class CompiledParts:
    """Some of a learner's methods, each compiled when the first is due."""

    def __init__(self, learner: Learner, parts: Sequence[Part]) -> None:
        self._learner, self._parts, config = learner, parts, learner.config
        self._from: float = 0 if config.executor == "compiled" else _EAGER_AT_FIRST
        self._from = self._from if is_worth_compiling(config) else np.inf
        # A single value needs all of float32: it is large beside the differences between actions.
        self._product = fastest_product(may_round=config.critic_atoms > 1)
        self._live = learner.changing_tensors()
        self._inputs: list[Tensor] = []
        self._batch: list[Rows] = []
        # By the choice of critics.
        self._compiled: dict[tuple[int, ...], list[Compiled]] = {}

    def run(self, which: int, batch: Batch, noise: Rows, say: Callable[[str], object]) -> bool:
        """False if it is left to eager torch."""
        learner = self._learner
        if learner.updates < self._from or len(noise) != learner.config.batch_size:
            return False
        if not (parts := self._compiled.get(learner.members) or self._compile(batch, noise, say)):
            return False
        for own, given in zip(self._batch, (*batch.given(), noise), strict=True):
            own[...] = given
        parts[which](self._inputs)
        return True

    @torch.inference_mode(False)
    def _compile(self, batch: Batch, noise: Rows, say: Callable[[str], object]) -> list[Compiled]:
        if len(self._compiled) == _MOST_CHOICES:
            return []
        self._batch = self._batch or [np.array(each, order="C") for each in (*batch.given(), noise)]
        self._inputs = [
            *(each.detach() for each in self._live),
            *map(torch.from_numpy, self._batch),
        ]
        notices = ["Compiling the update for this processor. It takes a minute, once"]
        try:
            self._compiled[self._learner.members] = parts = [
                compile_function(
                    self._of_tensors(part),
                    self._inputs,
                    self._product,
                    lambda: notices and say(notices.pop()),
                )
                for part in self._parts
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
        return parts

    def _of_tensors(self, part: Part) -> Callable[..., Tensor]:
        def function(*inputs: Tensor) -> Tensor:
            *batch, noise = inputs[len(self._live) :]
            stand_ins = {
                id(live): given.detach().requires_grad_(live.requires_grad)
                for live, given in zip(self._live, inputs, strict=False)
            }
            part(copy.deepcopy(self._learner, stand_ins), Batch(*batch), noise)
            return noise.new_zeros(())  # a graph needs a result

        return function


class CompiledExecutor(Executor):
    name = "compiled"

    def __init__(self, learner: Learner, experience: Experience) -> None:
        super().__init__(learner, experience)
        both = [partial(Learner.descend, actors_turn=each) for each in (False, True)]
        self._parts = CompiledParts(learner, both)

    def _descend(self, batch: Batch, noise: Rows, actors_turn: bool) -> None:
        with torch_threads(self.learner.config.threads or 1):
            if not self._parts.run(actors_turn, batch, noise, self.say):
                super()._descend(batch, noise, actors_turn)
