"""`td3 replay`: runs a policy on logged observations, and says what is odd about them."""

import csv
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from td3_serve._logs.columns import element_labels
from td3_serve._logs.left_out import describe
from td3_serve._replay import pace, plot as plotting
from td3_serve._replay.actions import ActionChecks, ActionComparison
from td3_serve._replay.bag import BagOptions, BagSource
from td3_serve._replay.findings import Finding, left_out_data, ranked
from td3_serve._replay.guard import GuardChecks
from td3_serve._replay.observations import ObservationChecks
from td3_serve._replay.player import Replayer
from td3_serve._replay.sources import RecordingSource, Source, open_source
from td3_serve._replay.statistics import ColumnStatistics, Envelope
from td3_serve._ros.bags import bag_at
from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import UsageError, text_cell
from td3_serve._shared.libraries import require
from td3_serve._shared.observation import Doubles
from td3_serve._shared.outputs import Output, expect_distinct


def _open_output(output: Output, names: list[str], stack: ExitStack) -> IO[str]:
    file = stack.enter_context(
        stack.enter_context(output.writing()).open("w", encoding="utf-8", newline="")
    )
    csv.writer(file, lineterminator="\n").writerow(map(text_cell, names))
    return file


@dataclass(frozen=True)
class _KnownGood:
    observations: ColumnStatistics
    largest_actions: Doubles
    source: Source


def _known_good(path: Path, policy: Policy, options: BagOptions) -> _KnownGood:
    contract, play = policy.contract, Replayer(policy)
    seen, largest = ColumnStatistics(contract.observation_size), np.zeros(contract.action_size)
    with open_source(path, contract, options) as source:
        for steps in source:
            seen.add(steps.observations.astype(np.float64))
            largest = np.fmax(largest, np.fmax.reduce(np.abs(play(steps))))
        _expect_rows(seen, source)
    return _KnownGood(seen, largest, source)


def _about_the_controller(
    source: Source, comparison: ActionComparison, names: list[str], good: Source | None
) -> list[Finding]:
    """What the source itself shows, and its actions. An order or a pace may be known as good."""
    meant = [each for each in good.findings if each.kind == "order"] if good else []
    found = [each for each in source.findings if each not in meant]
    if off_pace := source.off_pace(comparison.agrees):
        if not isinstance(source, RecordingSource) and not comparison.agrees:
            return [*found, off_pace]  # its rows are not the policy's steps, so none can agree
        if not (good and source.interval and pace.is_about(source.interval, good.interval)):
            found.append(off_pace)
    return [*found, *comparison.findings(names)]


def _expect_rows(seen: ColumnStatistics, source: Source) -> None:
    if not seen.rows and not any(each.kind == "dropped" for each in source.findings):
        reasons = "".join(f". Left out {describe(each)}" for each in source.left_out.reported())
        raise UsageError(f"it has no rows{reasons}")


def replay(
    policy: Policy,
    log: Path,
    *,
    output: Path | None = None,
    reference: Path | None = None,
    tolerance: float | None = None,
    plot: Path | None = None,
    force: bool = False,
    topics: Sequence[str] = (),
    max_age: float | None = None,
) -> dict[str, Any]:
    contract, options = policy.contract, BagOptions(topics, max_age)
    if (topics or max_age is not None) and not (bag_at(log) or (reference and bag_at(reference))):
        raise UsageError(f"--topic and --max-age are for bags, and {log} is none")
    names = element_labels(contract.observation_names, "obs", contract.observation_size)
    action_names = element_labels(contract.action_names, "action", contract.action_size)
    inputs = log, reference, policy.path
    table = (
        Output(output, "actions", inputs=inputs, force=force, columns=action_names)
        if output
        else None
    )
    picture = Output(plot, "plot", inputs=inputs, force=force) if plot else None
    expect_distinct(table, picture)
    if picture:
        require("matplotlib")
    good = _known_good(reference, policy, options) if reference else None
    checks = ObservationChecks(contract, good.observations if good else None)
    play, outputs = Replayer(policy), ActionChecks(contract, good.largest_actions if good else 0)
    guard = GuardChecks(policy)

    with ExitStack() as stack:
        source = stack.enter_context(open_source(log, contract, options))
        logged = source.logged_actions
        bag = source if isinstance(source, BagSource) else None
        comparison = ActionComparison(contract, logged, tolerance, source.carries_memory, not bag)
        envelope = Envelope(len(names) + len(action_names) + len(logged) if plot else 0)
        file = _open_output(table, action_names, stack) if table else None
        for steps in source:
            actions = play(steps)
            guard.add(steps)
            outputs.add(steps, actions, checks.seen.rows)
            checks.add(steps.observations.astype(np.float64), steps.is_latched)
            compared = (
                actions
                if steps.has_action is None
                else np.where(steps.has_action[:, None], actions, np.nan)
            )
            comparison.add(steps.actions, compared.astype(np.float64))
            if plot:
                envelope.add(np.hstack([steps.observations, actions, steps.actions]))
            if file:
                line = ",".join(["%.9g"] * len(action_names)) + "\n"
                file.write(line * len(actions) % tuple(actions.ravel().tolist()))
        _expect_rows(checks.seen, source)

        reference_source = good.source if good else None
        others = _about_the_controller(source, comparison, action_names, reference_source)
        others += [*guard.findings(names), *left_out_data(source.left_out, "log")]
        others += left_out_data(good.source.left_out, "reference") if good else ()
        findings = ranked([*checks.findings(names), *outputs.findings(), *others])
        findings = bag.without_consequences(findings) if bag else findings
        if file:
            file.flush()  # so that a full disk fails before either output is replaced
        if picture:
            panels = plotting.choose_panels(names, action_names, checks, logged, findings)
            picture.write_figure(plotting.draw(envelope, panels), dpi=110)
    largest = np.nan if bag and not bag.compared_rows else comparison.largest.max(initial=0)
    return {
        "rows": checks.seen.rows,
        "matched_by": source.matched_by,
        "ranges": [expected.whose for expected in checks.ranges],
        "has_memory": bool(contract.state_size),
        "episode_columns": source.episode_columns,
        "compared_actions": len(logged),
        "largest_difference": float(largest) if logged and np.isfinite(largest) else None,
        "topics": bag.topics if bag else {},
        "notes": bag.notes if bag else [],
        "left_out": source.left_out.reported(),
        "reference_left_out": good.source.left_out.reported() if good else [],
        "findings": [finding.reported() for finding in findings],
    }
