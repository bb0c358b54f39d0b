"""What a file leaves open is settled by episodes, or asked for. Nothing is guessed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_train._importers.options import Options
from td3_train._importers.questions import AmbiguityError, Question
from td3_train._importers.trials import Trials
from td3_train._reporter import say
from td3_train._spec.network import Network

# The whole policy, for the given flags. Raises AmbiguityError.
Build = Callable[[Options], Network]


def _asking(questions: Sequence[Question], has_env: bool) -> UsageError:
    could_try = not has_env and any(question.answers for question in questions)
    lines = [f"  - {question.text}" for question in questions]
    ending = ["Give those. Episodes may settle some of them, with --env ENV"] * could_try
    return UsageError("\n".join(["the file does not record:", *lines, *ending]))


def _as_flags(answers: dict[str, Any]) -> str:
    flags = {key.replace("_", "-"): value for key, value in answers.items()}
    return " ".join(
        f"--{'no-' * (not value)}{flag}" if isinstance(value, bool) else f"--{flag} {value}"
        for flag, value in flags.items()
    )


def _candidates(
    build: Build, options: Options, answers: dict[str, Any]
) -> Iterator[tuple[str, Network | UsageError]]:
    """Each way to answer all questions, by its flags."""
    try:
        yield _as_flags(answers), build(replace(options, **answers))
    except AmbiguityError as error:
        if not error.questions[0].answers:
            yield "", _asking(error.questions, has_env=True)
        for answer in error.questions[0].answers:
            yield from _candidates(build, options, answers | answer)
    except UsageError as error:  # it does not fit the env, for example
        yield "", error


def _distinct(candidates: dict[str, Network]) -> dict[str, Network]:
    """Episodes could never separate two that are the same function, and need not."""
    size = next(iter(candidates.values())).observation_size
    spreads = np.geomspace(0.03, 100, 32)[:, None]
    rows = spreads * np.random.default_rng(0).standard_normal((len(spreads), size))
    kept: dict[str, Any] = {}
    for flags, network in candidates.items():
        centre, spread = network.typical or (0, 1)
        actions = np.array(list(map(network.reference(), centre + spread * rows)))
        if not any(np.allclose(actions, other, rtol=0, atol=1e-4) for other in kept.values()):
            kept[flags] = actions
    return {flags: candidates[flags] for flags in kept}


def _by_episodes(trials: Trials, candidates: dict[str, Network]) -> str:
    left, means = trials.race(candidates)
    ranking = sorted(means, key=lambda flags: -means[flags])
    table = "\n".join(f"{means[flags]:12.1f}  {flags}" for flags in ranking[:16])
    if len(left) > 1 or left[0] is None:
        cause = (
            "show none of these to be better than no action"
            if None in left
            else f"cannot tell the best {len(left)} of these apart"
        )
        raise UsageError(
            f"the file leaves some flags open, and episodes {cause}. Pass those that it was "
            f"trained with. Mean returns:\n{table}"
        )
    say(f"Mean returns of what the file may be:\n{table}\nTook {left[0]}")
    return left[0]


def disambiguated(
    build: Build, options: Options, trials: Trials | None, lacking: Sequence[Question]
) -> Network:
    """`lacking` is what is known to be missing, and that episodes cannot supply."""
    try:
        network = build(options)
    except AmbiguityError as error:
        if lacking or not trials:
            raise _asking([*error.questions, *lacking], bool(trials)) from None
        found = list(_candidates(build, options, {}))
        candidates = {flags: each for flags, each in found if isinstance(each, Network)}
        if not candidates:
            raise next(each for _, each in found if isinstance(each, UsageError)) from None
        candidates = _distinct(candidates)
        return candidates[_by_episodes(trials, candidates)]
    if lacking:
        raise _asking(lacking, bool(trials))
    return network
