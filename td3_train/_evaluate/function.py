"""A hand-written controller, `function(observation) -> action`, as something to evaluate."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles
from td3_train._arrays import Indices, Rows
from td3_train._envs.actions import Actions
from td3_train._envs.batch import EnvBatch
from td3_train._envs.forms import AnyEnv, single_spaces
from td3_train._envs.make import batch_of, describe_failure, split_file
from td3_train._envs.spaces import Observations, Reader
from td3_train._envs.wrappers import Unwrapping, as_given
from td3_train._evaluate import fresh
from td3_train._evaluate.trace import on_host, own_observation

_REPLAYED_STEPS = 100


def _flat_action(space: spaces.Space[Any], action: Any, what: str = "the action") -> Doubles:
    """In the space's order, and not yet rounded to its type."""
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise UsageError(
                f"{what} must be a dict of {listing(space.spaces)}, not {action!r:.80}"
            )
        parts = list(space.spaces.items())
    elif isinstance(space, spaces.Tuple):
        if not isinstance(action, tuple | list) or len(action) != len(space):
            raise UsageError(f"{what} must be a tuple of {len(space)} parts, not {action!r:.80}")
        parts = [*enumerate(space.spaces)]  # type: ignore[list-item]
    else:
        return _numbers(action, space.shape or (), what)
    return np.concatenate([_flat_action(s, action[key], f"{what}[{key!r}]") for key, s in parts])


def _numbers(action: Any, shape: tuple[int, ...], what: str) -> Doubles:
    try:
        values = np.asarray(on_host(action))
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be a number, or a list or array of them, not {action!r:.80}")
    if values.size != (size := np.prod(shape, dtype=int)):
        raise UsageError(f"{what} has {values.size} elements instead of {size}")
    if values.squeeze().ndim > 1 and values.squeeze().shape != tuple(n for n in shape if n != 1):
        raise UsageError(f"{what} has the shape {values.shape} instead of {shape}")
    if not np.isfinite(values).all():
        raise UsageError(f"{what} is NaN or infinite")
    return values.astype(np.float64).ravel()


@contextmanager
def _failing_in(where: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"{where}: {describe_failure(error)}") from error


class FunctionController:
    """Each episode has a controller of its own, which sees what the env itself gave."""

    def __init__(self, source: str | Callable[..., Any], found: Unwrapping, env: AnyEnv) -> None:
        self._source, self._env = source, env
        observation_space, self._space = single_spaces(found.env)
        whole, self._actions = Observations.of(observation_space), Actions.of(self._space)
        self.envs: EnvBatch = batch_of([found], Reader(whole, whole))
        if taken_off := set(as_given(env).remaining) - set(found.remaining):
            warnings.warn(
                f"like the policy, the function acts beneath {listing(sorted(taken_off))}, in the "
                "unwrapped env's units",
                stacklevel=2,
            )
        # Made now, so that a mistake in it costs no episode.
        self._unused = [self._new()]
        # By env: its controller, and the number of its episode and of its last step.
        self._running: dict[int, tuple[Callable[[Any], Any], int, int]] = {}
        self._episodes = self._steps = self._clipped = 0
        self._first_clipped = ""
        self._opening: list[tuple[Any, Doubles]] = []

    def _new(self) -> Callable[[Any], Any]:
        with _failing_in("the controller could not be made"):
            if not isinstance(self._source, str):
                return fresh.from_callable(self._source, self._env)
            file = split_file(self._source)
            assert file
            return fresh.from_file(*file)

    def reset(self, envs: Indices) -> None:
        for env in envs.tolist():
            self._episodes += 1
            controller = self._unused.pop() if self._unused else self._new()
            self._running[env] = controller, self._episodes, 0

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        return np.array([self._act(env) for env in envs.tolist()])

    def _act(self, env: int) -> Doubles:
        controller, episode, step = self._running[env]
        self._running[env] = controller, episode, (step := step + 1)
        observation, where = own_observation(self.envs, env), f"episode {episode}, step {step}"
        with _failing_in(where):  # a copy, since many envs reuse one array
            action = _flat_action(self._space, controller(copy.deepcopy(observation)))
        if episode == 1 and step <= _REPLAYED_STEPS:
            self._opening.append((copy.deepcopy(observation), action))
        self._steps += 1
        self._count_clipping(action, where)
        return action

    def _count_clipping(self, action: Doubles, where: str) -> None:
        low, high = self._actions.low, self._actions.high
        # 0.1 is not outside a float32 bound of 0.1.
        is_outside = ~np.isclose(action, np.clip(action, low, high), rtol=1e-6, atol=0)
        for i in np.flatnonzero(is_outside)[:1]:
            self._clipped += 1
            self._first_clipped = self._first_clipped or (
                f"in {where}, action {i} was {action[i]:g}, outside {low[i]:g} to {high[i]:g}"
            )

    def clipping_notice(self) -> str | None:
        if not self._clipped:
            return None
        return (
            f"its action was out of bounds on {self._clipped} of {self._steps} steps, and was "
            f"clipped. First {self._first_clipped}"
        )

    def repeats_itself(self) -> bool:
        """Whether a new controller still answers the first observations as the first one did.

        That finds state which no copy reaches, such as a C library's.
        """
        controller = self._new()
        with _failing_in("when episode 1 was repeated"):
            again = [_flat_action(self._space, controller(each)) for each, _ in self._opening]
        first = np.array([action for _, action in self._opening])
        return bool(np.all(np.abs(again - first) <= 1e-6 * np.abs(first).max(0)))
