"""`td3 replay`: runs a policy on logged observations, and says what is odd about them."""

import csv
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from td3_serve import _core
from td3_serve.errors import UsageError, printable
from td3_serve.files import replacing
from td3_serve.observation import Floats, as_floats
from td3_serve.policy import Policy
from td3_serve.replay import plot as plotting
from td3_serve.replay.arrays import open_arrays
from td3_serve.replay.columns import Columns, count_known, element_labels, match
from td3_serve.replay.findings import ActionComparison, Finding, ObservationChecks
from td3_serve.replay.log import Doubles
from td3_serve.replay.statistics import Envelope, Statistics, Tally
from td3_serve.replay.text import open_text


class _Source:
    """A log's observations, logged actions and episode starts, in pieces."""

    def __init__(self, path: Path, contract: _core.Contract) -> None:
        self._path, self._stack = path, ExitStack()
        try:
            with path.open("rb") as file:
                start = file.read(8)
            if start.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
                self._log = open_arrays(path, start.startswith(b"PK"), self._stack)
            else:
                self._log = open_text(
                    path, start, partial(count_known, contract=contract), self._stack
                )
            self.columns: Columns = match(self._log, contract)
        except UsageError as error:
            self.close()
            raise UsageError(f"{path}: {error}") from None

    def close(self) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[tuple[Floats, Doubles, np.ndarray]]:
        found = self.columns
        groups = found.observations, list(found.actions.values()), list(found.boundaries.values())
        last = None
        try:
            for piece in self._log.read([i for group in groups for i in group]):
                observations, actions, marks = np.split(
                    piece, np.cumsum([len(g) for g in groups[:2]]), axis=1
                )
                marks = np.nan_to_num(marks)
                before = np.vstack([marks[:1] if last is None else last, marks[:-1]])
                starts = np.zeros(len(piece), bool)
                for name, now, then in zip(found.boundaries, marks.T, before.T, strict=True):
                    starts |= (
                        now != then
                        if name == "episode"
                        else (now if name == "reset" else then) != 0
                    )
                last = marks[-1:]
                yield as_floats(observations, "the log"), actions, starts
            if last is None:
                raise UsageError("it has no rows")
        except UsageError as error:
            raise UsageError(f"{self._path}: {error}") from None


class _Player:
    """A row with a fault gets NaN actions, and leaves the memory as it was."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._evaluator = policy, _core.Evaluator(policy._loaded.core)
        self._state = np.zeros(policy.contract.state_size, np.float32)

    def __call__(self, observations: Floats, starts: np.ndarray) -> Floats:
        if not self._state.size:
            return self._policy(observations)
        size = self._policy.contract.action_size
        actions = np.full((len(observations), size), np.nan, np.float32)
        reply = np.empty(size + self._state.size, np.float32)
        for row, (observation, start) in enumerate(zip(observations, starts, strict=True)):
            if start:
                self._state[:] = 0
            if self._evaluator.answer(np.concatenate([observation, self._state]), reply).ok:
                actions[row], self._state[:] = reply[:size], reply[size:]
        return actions


def _open_output(path: Path, names: list[str], stack: ExitStack) -> IO[str]:
    file = stack.enter_context(
        stack.enter_context(replacing(path)).open("w", encoding="utf-8", newline="")
    )
    # A spreadsheet would take a name that starts so for a formula.
    header = ["'" * name.startswith(tuple("=+-@")) + name for name in map(printable, names)]
    csv.writer(file, lineterminator="\n").writerow(header)
    return file


def _known_good(path: Path, contract: _core.Contract) -> Statistics:
    seen = Statistics(contract.observation_size)
    with closing(_Source(path, contract)) as source:
        for observations, _, _ in source:
            seen.add(observations.astype(np.float64))
    return seen


def _panels(
    names: list[str],
    actions: list[str],
    checks: ObservationChecks,
    columns: Columns,
    findings: list[Finding],
) -> list[plotting.Panel]:
    panels = []
    for i, name in enumerate(names):
        if kinds := [
            each.kind for each in findings if each.element == name and each.kind != "differs"
        ]:
            expected = next(((each.low[i], each.high[i]) for each in checks.ranges), None)
            panels.append(
                plotting.Panel(f"{name}: {', '.join(kinds)}", {"logged": i}, expected, True)
            )
    del panels[plotting.MOST_PANELS // 2 :]
    logged = {number: len(names) + len(actions) + i for i, number in enumerate(columns.actions)}
    for i, name in enumerate(actions):
        lines = {"replayed": len(names) + i} | ({"logged": logged[i]} if i in logged else {})
        differs = any(each.element == name and each.kind == "differs" for each in findings)
        panels.append(plotting.Panel(name, lines, None, differs))
    return panels[: plotting.MOST_PANELS]


def replay(
    policy: Policy,
    log: Path,
    *,
    output: Path | None = None,
    reference: Path | None = None,
    tolerance: float | None = None,
    plot: Path | None = None,
) -> dict[str, Any]:
    contract = policy.contract
    for written in filter(None, (output, plot)):
        if written.exists() and any(
            written.samefile(read) for read in filter(None, (log, reference, policy.path))
        ):
            raise UsageError(
                f"that would overwrite {written}, which is an input. Choose another name"
            )
    if plot:
        plotting.expect_drawable(plot)
    names = element_labels(contract.observation_names, "obs", contract.observation_size)
    action_names = element_labels(contract.action_names, "action", contract.action_size)
    checks = ObservationChecks(contract, _known_good(reference, contract) if reference else None)
    play, failures = _Player(policy), Tally(1)

    with ExitStack() as stack:
        source = stack.enter_context(closing(_Source(log, contract)))
        columns = source.columns
        comparison = ActionComparison(contract, list(columns.actions), tolerance)
        envelope = Envelope(len(names) + len(action_names) + len(columns.actions) if plot else 0)
        file = _open_output(output, action_names, stack) if output else None
        for observations, logged, starts in source:
            actions = play(observations, starts)
            failures.add(
                (np.isnan(actions[:, 0]) & np.isfinite(observations).all(1))[:, None],
                checks.seen.rows,
            )
            checks.add(observations.astype(np.float64))
            comparison.add(logged, actions.astype(np.float64))
            if plot:
                envelope.add(np.hstack([observations, actions, logged]))
            if file:
                line = ",".join(["%.9g"] * len(action_names)) + "\n"
                file.write(line * len(actions) % tuple(actions.ravel().tolist()))

    findings = [*checks.findings(names), *comparison.findings(action_names)]
    if failures.count[0]:
        detail = (
            "the policy computes NaN or infinity from finite observations on "
            f"{failures.count[0]:,} rows"
        )
        findings.append(Finding("policy", "no_action", detail, int(failures.first[0]) + 1))
    if plot:
        plotting.draw(envelope, _panels(names, action_names, checks, columns, findings), plot)
    largest = comparison.largest.max(initial=0)
    return {
        "rows": checks.seen.rows,
        "matched_by": "position" if columns.by_position else "name",
        "ranges": [expected.whose for expected in checks.ranges],
        "episode_columns": list(columns.boundaries),
        "compared_actions": len(columns.actions),
        "largest_difference": float(largest) if columns.actions and np.isfinite(largest) else None,
        "findings": [asdict(finding) for finding in findings],
    }
