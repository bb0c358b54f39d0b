"""`td3 eval`: a run's or a policy file's returns in an env."""

import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from td3_serve import Policy, Runner, _devices as devices
from td3_serve._errors import UsageError, listing
from td3_serve._observation import Flattener
from td3_serve._outputs import Output
from td3_train import _run_folder as run_folder
from td3_train._envs import AnyEnv, single_spaces
from td3_train._envs.arguments import EnvArguments
from td3_train._envs.facts import read_facts
from td3_train._envs.make import make_env, short_name
from td3_train._envs.stream import Stream
from td3_train._envs.wrappers import unwrap
from td3_train._episodes import Controller, TensorController, cap_notice, run_episodes
from td3_train._settings import read_settings
from td3_train._spaces import Actions, EnvFacts, Observations
from td3_train._video import recording


class _RunSubject:
    """A run's actor, in torch, as training evaluates it."""

    def __init__(self, path: Path, checkpoint: str | None, actor: str, device: str) -> None:
        from td3_train._gpu import choose_device
        from td3_train._trained import TrainedActor

        name, file = run_folder.locate(path, checkpoint)
        self._actor = trained = TrainedActor.load(file, actor).described_by(path)
        trained.network.to(choose_device(device))
        self.controller, self.tensor_controller = trained.controller, trained.tensor_controller
        self.report: dict[str, Any] = {"checkpoint": name, "step": trained.steps, "actor": actor}
        self.max_steps: int | None = trained.config.eval_max_steps
        self.env = trained.config.env
        observations, actions = trained.interface.observations, trained.interface.actions
        self.expects = EnvFacts(
            None if observations.terms else observations.names,
            actions.names,
            # One that the user has set overrules the env's.
            None if trained.config.period else trained.interface.period,
        )
        # Only the config, which is the user's to read and edit, may name code to run.
        config = path / run_folder.CONFIG
        self.trusted_env = read_settings(config).get("env") if config.is_file() else None

    def env_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._actor.config.env_kwargs, **given}

    def open(self, env: AnyEnv) -> Stream:
        env = unwrap(env).env
        self._actor.interface.expect_fit(*single_spaces(env))
        return Stream(env, self._actor.interface.observations.flatten)


class _PolicySubject:
    """A policy file, behind the guard, as a robot runs it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.report: dict[str, Any] = {"backend": policy.backend}
        self.max_steps: int | None = None
        self.trusted_env = None
        contract, source = policy.contract, policy.contract.source
        self.expects = EnvFacts(contract.observation_names, contract.action_names, contract.period)
        self.env = source.get("env")

    def env_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return EnvArguments.of(self._policy.contract.source).completed_by(given)

    def controller(self) -> Controller:
        # A fall is part of the return, so it must not end the evaluation.
        off = math.inf
        return Runner(
            self._policy, max_tilt=off, frozen_after=off, observation_limit=off, runaway_check=False
        ).step

    def tensor_controller(self) -> TensorController:
        import torch

        policy, state = self._policy, None

        def step(observations: torch.Tensor) -> torch.Tensor:
            nonlocal state
            actions = policy(observations.to(policy.device), state)
            if policy.contract.state_size:
                actions, state = actions
            return torch.as_tensor(actions)

        return step

    def open(self, env: AnyEnv) -> Stream:
        contract = self._policy.contract
        if contract.source.get("algorithm") == "td3" and "preset" in contract.source:
            env = unwrap(env).env  # as in training
        observation_space, action_space = single_spaces(env)
        observations, actions = Observations.of(observation_space), Actions.of(action_space)
        if (observations.size, actions.size) != (contract.observation_size, contract.action_size):
            raise UsageError(
                f"the env has {observations.size} observations and {actions.size} actions, but the "
                f"policy has {contract.observation_size} and {contract.action_size}"
            )
        bounds = np.array([contract.action_low, contract.action_high])
        allowed = np.clip(bounds, actions.low, actions.high)
        if not np.allclose(bounds[np.isfinite(bounds)], allowed[np.isfinite(bounds)]):
            warnings.warn("the policy's bounds are wider than the env's, which clips", stacklevel=3)
        if not (observations.terms and contract.observation_terms):
            return Stream(env, observations.flatten)
        self.expects = replace(self.expects, observation_names=None)  # they are matched by term
        return Stream(env, Flattener(observations.size, None, contract.observation_terms))


def _choose_env(
    subject: _RunSubject | _PolicySubject, given: str | None, kwargs: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    name = (
        given or subject.trusted_env or (subject.env if subject.env in gymnasium.registry else None)
    )
    if not name:
        hint = f" It was trained on {subject.env!r}." if subject.env else ""
        raise UsageError(f"name the env with --env.{hint}")
    if subject.env is None or short_name(name) != short_name(subject.env):
        return name, dict(kwargs)
    return name, subject.env_kwargs(kwargs)


def _point_out_differences(ours: EnvFacts, env: AnyEnv) -> None:
    theirs = read_facts(unwrap(env))
    if ours.period and theirs.period and not math.isclose(ours.period, theirs.period, rel_tol=0.01):
        message = f"the policy's period is {ours.period:g} s, but the env's {theirs.period:g} s"
        warnings.warn(message, stacklevel=3)
    elements = theirs.observation_names or Observations.of(single_spaces(env)[0]).names
    for kind, names, others in (
        ("observation", ours.observation_names, elements),
        ("action", ours.action_names, theirs.action_names),
    ):
        if names and others and set(names) == set(others) and list(names) != list(others):
            warnings.warn(
                f"the env has the policy's {kind}s in another order, {listing(others)}. They are "
                "passed by position, so this return says little",
                stacklevel=3,
            )


def evaluate(
    source: Path,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
    checkpoint: str | None = None,
    actor: str = "main",
    backend: str = "auto",
    device: str = "cpu",
    float16_tolerance: float | None = None,
    video: Path | None = None,
    force: bool = False,
) -> dict[str, Any]:
    film = Output(video, "video", inputs=[source], force=force) if video else None
    subject: _RunSubject | _PolicySubject
    gpu = devices.gpu_named(device)
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    if run_folder.is_training_output(source):
        if float16_tolerance is not None:
            raise UsageError("--float16-tolerance is for a policy file. Export the run first")
        subject = _RunSubject(source, checkpoint, actor, device)
    elif checkpoint or actor != "main":
        raise UsageError("--checkpoint and --actor choose within a run, and this is a policy file")
    else:
        subject = _PolicySubject(
            Policy(source, backend, device, float16_tolerance=float16_tolerance)
        )
    name, kwargs = _choose_env(subject, env, env_kwargs or {})
    kwargs |= {"render_mode": "rgb_array"} if video else {}

    with ExitStack() as stack:
        stream = subject.open(stack.enter_context(closing(make_env(name, kwargs))))
        _point_out_differences(subject.expects, stream.env)
        on_step = stack.enter_context(recording(stream.env, film)) if film else lambda: None
        cap = max_steps or subject.max_steps or 10_000
        result = run_episodes(
            stream, subject.controller, episodes, seed, cap, on_step, subject.tensor_controller
        )
    if result.capped:
        warnings.warn(f"{cap_notice(result, cap)} (--max-steps)", stacklevel=2)
    return {
        "mean_return": result.mean_return,
        "std_return": result.std_return,
        "returns": result.returns,
        "lengths": result.lengths,
        "capped": result.capped,
        "max_steps": cap,
        "env": short_name(name),
        "seed": seed,
        "device": device,
        **subject.report,
    }
