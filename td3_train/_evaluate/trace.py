"""What a controller met and did: how each episode began, and all of the first one."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from td3_serve._shared.observation import Floats
from td3_train._arrays import HOST, Indices, Rows, device_for, is_tensor
from td3_train._envs.actions import Actions
from td3_train._envs.batch import EnvBatch
from td3_train._envs.forms import single_spaces
from td3_train._envs.spaces import Observations
from td3_train._envs.vector import VectorEnvs
from td3_train._evaluate.episodes import Controller


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the arrays of a Dict or Tuple."""
    if isinstance(value, Mapping):
        return {key: _mapped(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [_mapped(function, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return function(value)


def on_host(array: Any) -> Any:
    if (device := device_for(array)) is not HOST:
        array = device.floats(array, "the array")
    return HOST.put(array) if is_tensor(array) else array


def own_observation(envs: EnvBatch, env: int) -> Any:
    """Of one running env, in the form and type that it gave. Single envs are evaluated singly."""
    given = envs.last_observation
    return _mapped(lambda rows: rows[env], given) if isinstance(envs, VectorEnvs) else given


class TracingController:
    """A controller that takes notes, and has another one act."""

    def __init__(self, controller: Controller, envs: EnvBatch, keeps_episode: bool) -> None:
        self._controller, self._envs, self._keeps_episode = controller, envs, keeps_episode
        observation_space, action_space = single_spaces(envs.env)
        self._flatten = Observations.of(observation_space).flatten
        self._actions = Actions.of(action_space)
        # A digest of each episode's first observation.
        self.starts: list[bytes] = []
        # The actions are those that the env was given.
        self.observations: list[Floats] = []
        self.actions: list[Rows] = []

    def _observe(self, env: int) -> Floats:
        return self._flatten(_mapped(on_host, own_observation(self._envs, env))).copy()

    def reset(self, envs: Indices) -> None:
        self._keeps_episode &= not self.starts
        self.starts += [sha256(self._observe(env).tobytes()).digest() for env in envs.tolist()]
        self._controller.reset(envs)

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        actions = self._controller(envs, rows)
        if self._keeps_episode and envs[0] == 0:
            self.observations.append(self._observe(0))
            self.actions.append(self._actions.for_env(HOST.put(actions[:1]))[0])
        return actions
