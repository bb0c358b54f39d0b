"""What can be evaluated: a trained actor, or a policy file."""

import json
import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from td3_serve import Policy, Runner
from td3_serve._shared.errors import UsageError
from td3_train._actor.actor import ActorController
from td3_train._actor.trained import TrainedActor
from td3_train._arrays import Device, Indices, Rows, device_of
from td3_train._config.settings import read_settings
from td3_train._envs.actions import Actions
from td3_train._envs.arguments import EnvArguments
from td3_train._envs.batch import EnvBatch
from td3_train._envs.folding import beneath
from td3_train._envs.forms import AnyEnv, single_spaces
from td3_train._envs.interface import EnvFacts, Interface
from td3_train._envs.make import batch_of
from td3_train._envs.spaces import Observations, Reader
from td3_train._envs.wrappers import Unwrapping, as_given
from td3_train._evaluate.episodes import Controller, RowByRow
from td3_train._run import folder as run_folder


def _point_out_clipping(ends: Any, actions: Actions) -> None:
    bounds = np.array(ends)
    allowed = np.clip(bounds, actions.low, actions.high)
    if not np.allclose(bounds[np.isfinite(bounds)], allowed[np.isfinite(bounds)]):
        warnings.warn("the policy's bounds are wider than the env's, which clips", stacklevel=4)


class RunSubject:
    """A run's or an agent's actor, as training evaluates it."""

    def __init__(self, name: str, trained: TrainedActor, device: str, path: Path | None) -> None:
        self._trained = trained
        self._device: Device | None = None
        if device != "cpu":
            from td3_train._arrays import gpu

            self._device = gpu.torch_device(gpu.choose_device(device))
        self.report: dict[str, Any] = {
            "checkpoint": name,
            "step": trained.steps,
            "actor": trained.which,
        }
        self.max_steps: int | None = trained.config.eval_max_steps
        self.time_limit = trained.time_limit
        self.env, self.period = trained.config.env, trained.interface.period
        exported = trained.interface.exported
        self.wrappers: Collection[str] | None = exported.wrappers
        observations, actions = exported.observations, exported.actions
        self.expects = EnvFacts(
            None if observations.terms else observations.names,
            actions.names,
            # One that the user has set overrules the env's.
            None if trained.config.period else trained.interface.period,
        )
        # Only the config, which is the user's to read and edit, may name code to run.
        config = path and path / run_folder.CONFIG
        self.trusted_env = read_settings(config).get("env") if config and config.is_file() else None

    def env_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._trained.config.env_kwargs, **given}

    def observation_names(self, whole: Observations) -> Sequence[str] | None:
        ours = self._trained.interface.exported.observations
        return ours.names if ours.terms == whole.terms else None

    def unwrap(self, env: AnyEnv) -> Unwrapping:
        interface = self._trained.interface
        return beneath(env, interface.exported.wrappers, interface.affine_wrappers)

    def open(self, env: AnyEnv) -> EnvBatch:
        interface, found = self._trained.interface, self.unwrap(env)
        exported, spaces = interface.exported, single_spaces(found.env)
        # A wrapper may have given the env more than its bounds allow.
        exported.expect_fit(*spaces, within_bounds=not interface.action_map)
        _point_out_clipping([exported.actions.low, exported.actions.high], Actions.of(spaces[1]))
        return batch_of([found], exported.reader)

    def controller(self, envs: EnvBatch) -> Controller:
        interface = self._trained.interface
        controller = ActorController(self._trained.actor, envs.count, device=self._device)
        return _Mapped(controller, interface) if interface.unwrapped else controller


class _Mapped:
    """Does the work of the affine wrappers, as the export does."""

    def __init__(self, controller: Controller, interface: Interface) -> None:
        self._controller, self._interface = controller, interface

    def reset(self, envs: Indices) -> None:
        self._controller.reset(envs)

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        interface = self._interface
        return interface.unwrapped_actions(self._controller(envs, interface.wrapped_rows(rows)))


class _BatchedPolicy:
    """For rows that are on a GPU, and stay there."""

    def __init__(self, policy: Policy, count: int) -> None:
        self._policy = policy
        self._state: Rows = np.zeros((count, policy.contract.state_size), np.float32)

    def reset(self, envs: Indices) -> None:
        self._state[device_of(self._state).put(envs)] = 0

    def __call__(self, envs: Indices, rows: Rows) -> Rows:
        if not self._policy.contract.state_size:
            return self._policy(rows)
        device = device_of(rows)
        self._state, which = device.put(self._state), device.put(envs)
        actions, state = self._policy(rows, self._state[which])
        self._state[which] = device.put(state)
        return actions


class PolicySubject:
    """A policy file, behind the guard, as a robot runs it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.report: dict[str, Any] = {"backend": policy.backend}
        self.max_steps: int | None = None
        self.trusted_env = None
        contract, source = policy.contract, policy.contract.source
        self.expects = EnvFacts(contract.observation_names, contract.action_names, contract.period)
        self.env = None if source.get("env") == "unknown" else source.get("env")
        self.period = contract.period
        # Those that stayed in training. Of a policy from elsewhere they are not known.
        self.wrappers: Collection[str] | None = None
        if source.get("algorithm") == "td3" and "preset" in source:
            self.wrappers = json.loads(source.get("wrappers", "[]"))

    @property
    def time_limit(self) -> int:
        steps = self._policy.contract.source.get("max_episode_steps", "")
        return int(steps) if re.fullmatch("[0-9]{1,9}", steps) else 0

    def env_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return EnvArguments.of(self._policy.contract.source).completed_by(given)

    def controller(self, envs: EnvBatch) -> Controller:
        if self._policy.device != "cpu" and envs.count > 1:
            return _BatchedPolicy(self._policy, envs.count)
        # A fall is part of the return, so it must not end the evaluation.
        off: Any = dict.fromkeys(("max_tilt", "frozen_after", "observation_limit"), math.inf)
        return RowByRow(lambda: Runner(self._policy, runaway_check=False, **off).step)

    def observation_names(self, whole: Observations) -> Sequence[str] | None:
        contract = self._policy.contract
        is_alike = not whole.terms or whole.places == dict(contract.observation_terms)
        return contract.observation_names if is_alike else None

    def unwrap(self, env: AnyEnv) -> Unwrapping:
        in_graph = json.loads(self._policy.contract.source.get("wrappers_in_graph", "[]"))
        return as_given(env) if self.wrappers is None else beneath(env, self.wrappers, in_graph)

    def open(self, env: AnyEnv) -> EnvBatch:
        contract, found = self._policy.contract, self.unwrap(env)
        if self.wrappers is not None and "units" in contract.source:
            raise UsageError(
                "this policy was exported with a spec, so its readings and actions are a robot's, "
                "and not the env's. Evaluate its run, or rehearse it with `td3 sim`"
            )
        observation_space, action_space = single_spaces(found.env)
        whole, actions = Observations.of(observation_space), Actions.of(action_space)
        wanted, terms = whole, contract.observation_terms
        if whole.terms and terms:
            self.expects = replace(self.expects, observation_names=None)  # they are matched by term
            wanted = Observations(
                contract.observation_size, tuple((n, at.stop - at.start) for n, at in terms.items())
            )
            if not set(wanted.terms) <= set(whole.terms):
                raise UsageError(
                    f"the env's observations are {dict(whole.terms)}, but the policy's are "
                    f"{dict(wanted.terms)}"
                )
        if (wanted.size, actions.size) != (contract.observation_size, contract.action_size):
            raise UsageError(
                f"the env has {wanted.size} observations and {actions.size} actions, but the "
                f"policy has {contract.observation_size} and {contract.action_size}"
            )
        _point_out_clipping([contract.action_low, contract.action_high], actions)
        return batch_of([found], Reader(whole, wanted))


Subject: TypeAlias = RunSubject | PolicySubject
