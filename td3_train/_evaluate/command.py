"""`td3 eval` and `evaluate`: a run's or a policy's returns in an env."""

import math
import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium

from td3_serve import Policy, _devices as devices
from td3_serve._errors import UsageError, listing
from td3_serve._outputs import Output
from td3_train._actor.trained import chosen_actor
from td3_train._envs.facts import read_facts
from td3_train._envs.forms import AnyEnv, is_env, single_spaces
from td3_train._envs.interface import EnvFacts
from td3_train._envs.make import EnvMaker, short_name
from td3_train._envs.spaces import Observations
from td3_train._envs.wrappers import Unwrapping
from td3_train._evaluate.episodes import Episodes, Evaluation, cap_notice
from td3_train._evaluate.subjects import PolicySubject, RunSubject
from td3_train._evaluate.video import recording
from td3_train._run import folder as run_folder

if TYPE_CHECKING:
    from td3_train._agent.agent import Agent
    from td3_train._run.setup import EnvSource


def _choose_env(
    subject: RunSubject | PolicySubject, given: str | None, kwargs: Mapping[str, Any]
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
    theirs = read_facts(Unwrapping(env))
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


def _subject(
    source: Any,
    checkpoint: str | None,
    actor: str,
    backend: str,
    device: str,
    float16: float | None,
) -> RunSubject | PolicySubject:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, Policy) or (path and not run_folder.is_training_output(path)):
        if checkpoint or actor != "main":
            raise UsageError(
                "--checkpoint and --actor choose within a run, and this is a policy file"
            )
        return PolicySubject(
            Policy(path, backend, device, float16_tolerance=float16) if path else source
        )
    if float16 is not None:
        raise UsageError("--float16-tolerance is for a policy file. Export the run first")
    if path:
        return RunSubject(*chosen_actor(path, checkpoint, actor), device, path)
    from td3_train._agent.agent import Agent, state_of

    if not isinstance(source, Agent) or checkpoint:
        raise UsageError("evaluate takes a run, a policy, or an Agent, which has no checkpoints")
    return RunSubject("agent", state_of(source).trained(actor), device, None)


def evaluate_and_report(
    source: "str | os.PathLike[str] | Policy | Agent",
    env: "EnvSource | None" = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
    checkpoint: str | None = None,
    actor: str = "main",
    backend: str = "auto",
    device: str = "cpu",
    float16_tolerance: float | None = None,
    video: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """What `td3 eval --json` prints."""
    if episodes < 1 or (max_steps is not None and max_steps < 1):
        raise UsageError("episodes and max_steps must be at least 1")
    inputs = [source if isinstance(source, str | os.PathLike) else None]
    film = Output(Path(video), "video", inputs=inputs, force=force) if video else None
    gpu = devices.gpu_named(device)
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    subject = _subject(source, checkpoint, actor, backend, device, float16_tolerance)
    kwargs = dict(env_kwargs or {})
    if env is None or isinstance(env, str):
        env, kwargs = _choose_env(subject, env, kwargs)
    kwargs |= {"render_mode": "rgb_array"} if video else {}

    with ExitStack() as stack:
        given: Any = env
        envs = subject.open(given if is_env(given) else EnvMaker(given, kwargs, stack).one())
        _point_out_differences(subject.expects, envs.env)
        on_step = stack.enter_context(recording(envs.env, film)) if film else lambda: None
        cap = max_steps or subject.max_steps or 10_000
        result = Episodes(episodes, cap).run(envs, subject.controller(envs), seed, on_step).result()
    if result.capped:
        warnings.warn(f"{cap_notice(result, cap)} (--max-steps)", stacklevel=2)
    return {
        "mean_return": result.mean_return,
        "std_return": result.std_return,
        **vars(result),
        "max_steps": cap,
        "env": short_name(env) if isinstance(env, str) else "own env",
        "seed": seed,
        "device": device,
        **subject.report,
    }


def evaluate(
    source: "str | os.PathLike[str] | Policy | Agent",
    env: "EnvSource | None" = None,
    **options: Any,
) -> Evaluation:
    """Do what `td3 eval` does. Its options are keywords, such as `episodes`, `seed` and `video`."""
    report = evaluate_and_report(source, env, **options)
    return Evaluation(report["returns"], report["lengths"], report["capped"], report["info"])
