"""`td3 eval` and `evaluate`: a run's or a policy's returns in an env, alone or against another."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import gymnasium

from td3_serve import Policy
from td3_serve._runtime import devices
from td3_serve._runtime.tolerances import FLOAT32, Tolerances
from td3_serve._shared.errors import Td3Error, UsageError
from td3_serve._shared.outputs import Output, expect_distinct
from td3_train._actor.trained import chosen_actor
from td3_train._envs.batch import EnvBatch
from td3_train._envs.facts import read_facts
from td3_train._envs.forms import is_env, single_spaces
from td3_train._envs.make import EnvMaker, short_name, split_file
from td3_train._envs.spaces import Observations
from td3_train._envs.wrappers import Unwrapping
from td3_train._evaluate.comparison import Comparison, Difference, compare
from td3_train._evaluate.episodes import Controller, Episodes, Evaluation, cap_notice
from td3_train._evaluate.fit import expect_comparable, point_out_differences
from td3_train._evaluate.function import FunctionController
from td3_train._evaluate.subjects import PolicySubject, RunSubject, Subject
from td3_train._evaluate.trace import TracingController
from td3_train._evaluate.video import recording
from td3_train._run import folder as run_folder

if TYPE_CHECKING:
    from typing import TypeAlias

    from td3_train._agent.agent import Agent
    from td3_train._run.setup import EnvSource

    Source: TypeAlias = str | os.PathLike[str] | Policy | Agent
    Other: TypeAlias = Source | Callable[..., Any]

_UNREPEATABLE = (
    "after the last episode, a new controller did not repeat the first one's actions on the same "
    "observations. It is random, or depends on more than them, such as a clock or state that "
    "outlasts an episode. Give it a reset() that clears that"
)


@dataclass
class _Contestant:
    name: str
    envs: EnvBatch
    controller: Controller
    report: Mapping[str, Any]


def _choose_env(
    subject: Subject, given: str | None, kwargs: Mapping[str, Any]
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


def _subject(
    source: Any,
    checkpoint: str | None,
    actor: str,
    backend: str,
    device: str,
    tolerances: Tolerances,
) -> Subject:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, Policy) or (path and not run_folder.is_training_output(path)):
        if checkpoint or actor != "main":
            raise UsageError(
                "--checkpoint and --actor choose within a run, and this is a policy file"
            )
        return PolicySubject(
            Policy(path, backend, device, **tolerances._asdict()) if path else source
        )
    for name in tolerances.given():
        raise UsageError(f"--{name}-tolerance is for a policy file. Export the run first")
    if path:
        return RunSubject(*chosen_actor(path, checkpoint, actor), device, path)
    from td3_train._agent.agent import Agent, actor_of

    if not isinstance(source, Agent) or checkpoint:
        raise UsageError("evaluate takes a run, a policy, or an Agent, which has no checkpoints")
    return RunSubject("agent", actor_of(source, actor), device, None)


def _name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return short_name(os.fspath(source))
    return str(getattr(source, "__name__", f"the {type(source).__name__}"))


def _function_in(against: Any) -> str | Callable[..., Any] | None:
    """A hand-written controller, or its `file.py:function`. None for a run or a policy."""
    if not isinstance(against, str | os.PathLike):
        return against if callable(against) and not isinstance(against, Policy) else None
    if (name := os.fspath(against)).endswith(".py"):
        raise UsageError(f"name the controller's function, as in {name}:pid")
    if (file := split_file(name)) and not file[0].is_file():
        raise UsageError(f"there is no file {file[0]}")
    return name if file else None


@contextmanager
def _about(name: str | None) -> Iterator[None]:
    """Errors and warnings say which of the two they are about."""
    if name is None:
        yield
        return
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except Td3Error as error:
        error.args = (f"{name}: {error}",)
        raise
    finally:
        for each in caught:
            warnings.warn(f"{name}: {each.message}", each.category, stacklevel=3)


def _opened(name: str, subject: Subject, env: Any) -> _Contestant:
    envs = subject.open(env)
    point_out_differences(subject.expects, envs.env)
    return _Contestant(name, envs, subject.controller(envs), subject.report)


def _element_names(
    subjects: Sequence[Subject], envs: EnvBatch
) -> tuple[Sequence[str], Sequence[str]]:
    """Of the observations and the actions, in the env's order."""
    facts, whole = read_facts(Unwrapping(envs.env)), Observations.of(single_spaces(envs.env)[0])

    def chosen(kind: str, size: int, own: Any, *known: Any) -> Sequence[str]:
        names = next(filter(None, known), None)
        # The settings' names overrule the env's, but not its order.
        if names and set(names) != set(own or ()):
            return tuple(names)
        return own or [f"{kind}.{i}" for i in range(size)]

    known = [each.observation_names(whole) for each in subjects]
    if facts.observation_names and not (whole.terms and any(known)):
        whole = whole.named(tuple(facts.observation_names))
    actions = (each.expects.action_names for each in subjects)
    return (
        chosen("observation", whole.size, whole.names, *known),
        chosen("action", envs.action_size, facts.action_names, *actions),
    )


def _summary(result: Evaluation) -> dict[str, Any]:
    return {"mean_return": result.mean_return, "std_return": result.std_return, **vars(result)}


def evaluate_and_report(
    source: "Source",
    env: "EnvSource | None" = None,
    *,
    against: "Other | None" = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
    checkpoint: str | None = None,
    actor: str = "main",
    backend: str = "auto",
    device: str = "cpu",
    float16_tolerance: float | None = None,
    int8_tolerance: float | None = None,
    video: str | os.PathLike[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """What `td3 eval --json` prints."""
    if episodes < 1 or (max_steps is not None and max_steps < 1):
        raise UsageError("episodes and max_steps must be at least 1")
    inputs = [each for each in (source, against) if isinstance(each, str | os.PathLike)]
    film = Output(Path(video), "video", inputs=inputs, force=force) if video else None
    picture = Output(Path(plot), "plot", inputs=inputs, force=force) if plot else None
    expect_distinct(film, picture)
    gpu = devices.gpu_named(device)
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    tolerances = Tolerances(float16_tolerance, int8_tolerance)
    subjects = [_subject(source, checkpoint, actor, backend, device, tolerances)]
    names = [_name(source)] if against is None else [_name(source), _name(against)]
    if len(set(names)) < len(names):
        names[1] += " (against)"
    # For messages: one controller alone needs no name.
    abouts: Sequence[str | None] = [None] if against is None else names
    with _about(abouts[-1]):
        function = _function_in(against)
        if against is not None and function is None:
            subjects.append(_subject(against, None, "main", backend, device, FLOAT32))
    kwargs = dict(env_kwargs or {})
    if env is None or isinstance(env, str):
        env, kwargs = _choose_env(next((s for s in subjects if s.env), subjects[0]), env, kwargs)
    kwargs |= {"render_mode": "rgb_array"} if video else {}
    cap = max_steps or next((s.max_steps for s in subjects if s.max_steps), 10_000)
    limit = 0 if max_steps else next((s.time_limit for s in subjects if s.time_limit), 0)

    with ExitStack() as stack:
        # One env serves both: a real plant, and some simulators, exist only once.
        given: Any = env
        given = given if is_env(given) else EnvMaker(given, kwargs, stack).one()
        with _about(abouts[0]):
            contestants = [_opened(names[0], subjects[0], given)]
        with _about(abouts[-1]):
            if function is not None:
                controller = FunctionController(function, subjects[0].unwrap(given), given)
                contestants.append(_Contestant(names[1], controller.envs, controller, {}))
            elif against is not None:
                contestants.append(_opened(names[1], subjects[1], given))
                expect_comparable(subjects[0], subjects[1], given, bool(picture))
        envs = contestants[0].envs
        if picture:
            elements = _element_names(subjects, envs)
            period = read_facts(Unwrapping(envs.env)).period or subjects[0].period
        on_step = stack.enter_context(recording(envs.env, film)) if film else lambda: None
        results, traces, doubt = [], [], None
        for each, about in zip(contestants, abouts, strict=True):
            acting = each.controller
            if picture or against is not None:
                traces.append(
                    acting := TracingController(acting, each.envs, keeps_episode=bool(picture))
                )
            with _about(about):
                result = (
                    Episodes(episodes, cap, limit).run(each.envs, acting, seed, on_step).result()
                )
                if result.capped:
                    warnings.warn(f"{cap_notice(result, cap)} (--max-steps)", stacklevel=2)
                if isinstance(each.controller, FunctionController):
                    if notice := each.controller.clipping_notice():
                        warnings.warn(notice, stacklevel=2)
                    doubt = None if each.controller.repeats_itself() else _UNREPEATABLE
            results.append(result)

    report = {
        **_summary(results[0]),
        "max_steps": min(cap, limit or cap),
        "env": short_name(env) if isinstance(env, str) else "own env",
        "seed": seed,
        "device": device,
        **subjects[0].report,
    }
    if against is not None:
        returns, starts = [r.returns for r in results], [trace.starts for trace in traces]
        difference = compare(names, returns, starts, doubt)
        if doubt or not difference.same_episodes:
            warnings.warn(difference.verdict, stacklevel=2)
        other = {"name": names[1], **_summary(results[1]), **contestants[1].report}
        report |= {"name": names[0], "against": other, "difference": vars(difference)}
    if picture:
        from td3_train._evaluate.episode_plot import draw_episode

        labels = [f"{n}, return {r.returns[0]:.6g}" for n, r in zip(names, results, strict=True)]
        lines, title = list(zip(labels, traces, strict=True)), f"{report['env']}, seed {seed}"
        picture.write_figure(draw_episode(lines, *elements, period, title), dpi=100)
    return report


@overload
def evaluate(
    source: "Source", env: "EnvSource | None" = None, *, against: "Other", **options: Any
) -> Comparison: ...


@overload
def evaluate(source: "Source", env: "EnvSource | None" = None, **options: Any) -> Evaluation: ...


def evaluate(source: "Source", env: "EnvSource | None" = None, **options: Any) -> Evaluation:
    """Do what `td3 eval` does. Its options are keywords, such as `episodes` and `against`."""
    report = evaluate_and_report(source, env, **options)

    def values(entries: Mapping[str, Any]) -> list[Any]:
        return [entries[field.name] for field in fields(Evaluation)]

    if "against" not in report:
        return Evaluation(*values(report))
    other, difference = Evaluation(*values(report["against"])), Difference(**report["difference"])
    return Comparison(*values(report), against=other, difference=difference)
