"""The latency of one step on this machine, beside ONNX Runtime's."""

import gc
import itertools
import math
import platform
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve import _core
from td3_serve._bench import crossover
from td3_serve._bench.paced import run_paced
from td3_serve._runtime.backends import onnx_runtime
from td3_serve._runtime.options import Fallback
from td3_serve._runtime.policy import Policy
from td3_serve._runtime.runner import Runner, describe_fault
from td3_serve._shared.errors import PolicyError, UsageError
from td3_serve._shared.observation import UPRIGHT, Floats, as_floats

# Contestants take turns in blocks of this many steps: short enough that both meet the same noise,
# long enough that each runs with its own weights in the cache.
_BLOCK = 250
# With no robot to answer them, fed-back actions can grow without end. So episodes are short.
_EPISODE = 8


def _sample_observations(contract: _core.Contract, rows: int) -> Floats:
    """Uniform within the range seen in training, or standard normal where that is unknown."""
    random = np.random.default_rng(0)
    shape = (rows, contract.observation_size)
    known = np.isfinite(contract.observation_low) & np.isfinite(contract.observation_high)
    low, high = (
        np.where(known, x, 0) for x in (contract.observation_low, contract.observation_high)
    )
    inside = random.uniform(low, high, shape)
    drawn = np.where(known, inside, random.standard_normal(shape))
    for name, kind in contract.observation_kinds.items():
        if kind == "gravity":  # upright, since a fall would latch
            level = UPRIGHT[contract.quaternions.get(name)]
            drawn[:, contract.observation_terms[name]] = random.normal(
                level, 0.01, (rows, len(level))
            )
    rules = _core.Rules(contract)
    return drawn.clip(rules.limit_low or -np.inf, rules.limit_high or np.inf).astype(np.float32)


def read_observations(path: Path, contract: _core.Contract) -> Floats:
    try:
        rows = as_floats(np.load(path, allow_pickle=False), str(path))
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is not a .npy file of numbers: {error}") from None
    if rows.ndim != 2 or rows.shape[1] != contract.observation_size or not len(rows):
        raise UsageError(
            f"{path} has the shape {rows.shape} instead of (rows, {contract.observation_size})"
        )
    return rows


def _runner(policy: Policy, fallback: Fallback = "raise") -> Runner:
    """Rows are stepped out of their order, so what needs their history must not be a fault."""
    contract = policy.contract
    watched = {rule.elements[0] for rule in _core.Rules(contract).frozen}
    never = 1e8 * contract.period if contract.period else math.inf  # a finite one is still timed
    terms = {name: never for name, at in contract.observation_terms.items() if at.start in watched}
    return Runner(policy, fallback, runaway_check=False, frozen_after=terms or None)


def _without_faults(policy: Policy, rows: list[Floats]) -> list[Floats]:
    """A step that the guard refuses runs no policy, so its time would flatter td3."""
    runner, contract, good, cause = _runner(policy, "hold"), policy.contract, [], ""
    for number, row in enumerate(rows, 1):
        runner.reset()
        runner.step(row)
        if runner.status:
            good.append(row)
        elif not cause:
            names = contract.observation_names, contract.action_names
            cause = f"in row {number:,}, {describe_fault(runner.status, *names)}"
    if not good:
        raise UsageError(f"every observation is a fault: {cause}")
    if cause:
        left_out = len(rows) - len(good)
        warnings.warn(
            f"left out {left_out:,} of {len(rows):,} rows as faults: {cause}", stacklevel=3
        )
    return good


class _Ours:
    def __init__(self, policy: Policy) -> None:
        self.runner, self._steps = _runner(policy), itertools.count()
        self.action = np.zeros(policy.contract.action_size, np.float32)

    def run(self, rows: list[Floats], times: list[int]) -> None:
        step, out, now = self.runner.step, self.action, time.perf_counter_ns
        has_memory = self.runner.contract.state_size > 0
        for row in rows:
            if has_memory and next(self._steps) % _EPISODE == 0:
                self.runner.reset()
            start = now()
            step(row, out)
            times.append(now() - start)


class _OnnxRuntime:
    """At its best: one thread, bound buffers, and its input copied outside the timed call."""

    def __init__(self, policy: Policy) -> None:
        contract, model = policy.contract, _core.read_file(policy.path)
        sizes = contract.observation_size, contract.state_size, contract.action_size
        self._obs, self._state, self.action = (np.zeros(size, np.float32) for size in sizes)
        self._next_state, self._steps = np.zeros_like(self._state), itertools.count()
        self._call: Callable[[], None] = onnx_runtime.Session(
            _core.PolicyFile(model).signature, model
        ).bind(self._obs, self._state, self.action, self._next_state)

    def run(self, rows: list[Floats], times: list[int]) -> None:
        call, now = self._call, time.perf_counter_ns
        for row in rows:
            self._obs[:] = row
            self._state[:] = self._next_state if next(self._steps) % _EPISODE else 0
            start = now()
            call()
            times.append(now() - start)


def _expect_agreement(policy: Policy, rows: list[Floats]) -> None:
    ours, peer, contract = _Ours(policy), _OnnxRuntime(policy), policy.contract
    for row in rows:
        ours.run([row], [])
        peer.run([row], [])
        theirs = np.clip(peer.action, contract.action_low, contract.action_high)
        allowed = 1e-3 * max(1, abs(theirs).max()) + sum(policy._tolerances.given().values())
        if not np.allclose(ours.action, theirs, rtol=1e-3, atol=allowed):
            raise PolicyError(f"{policy.path}: td3 gives {ours.action}, ONNX Runtime {theirs}")


def _prepared_steps(policy: Policy, rows: list[Floats], steps: int, rate: float) -> list[int]:
    ours, times = _Ours(policy), list[int]()
    run_paced(rate, steps, lambda i: ours.run([rows[i % len(rows)]], times), ours.runner)
    return times


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def measure(
    policy: Policy,
    observations: Floats | None = None,
    steps: int | None = None,
    rate: float | None = None,
) -> dict[str, Any]:
    """Microseconds per call from Python, the clock's own cost included."""
    steps = steps or (max(round(2 * rate), 5) if rate else 20_000)
    if observations is None:
        observations = _sample_observations(policy.contract, 1024)
        rows = list(observations)
    else:
        rows = _without_faults(policy, list(observations[: max(steps, 1024)]))
    contestants: dict[str, _Ours | _OnnxRuntime] = {"td3": _Ours(policy)}
    if policy.backend != "torchscript":
        try:
            contestants["onnxruntime"] = _OnnxRuntime(policy)
        except PolicyError as error:  # the native back end may read a newer opset
            warnings.warn(f"{policy.path}: {error}", stacklevel=2)
        else:
            _expect_agreement(policy, rows[:16])

    times: dict[str, list[int]] = {name: [] for name in contestants}
    block_size = min(_BLOCK, -(-steps // 4)) if rate else _BLOCK
    blocks = [(name, first) for first in range(0, steps, block_size) for name in contestants]
    pacing = {}

    def block(first: int) -> list[Floats]:
        return [rows[i % len(rows)] for i in range(first, min(first + block_size, steps))]

    collecting = gc.isenabled()
    gc.disable()
    try:
        for contestant in contestants.values():
            contestant.run(block(-block_size), [])  # to warm up
        if rate:
            turns = [(name, row) for name, first in blocks for row in block(first)]
            pacing = run_paced(
                rate,
                len(turns),
                lambda i: contestants[turns[i][0]].run([turns[i][1]], times[turns[i][0]]),
            )
            if policy.instruction_set:
                times["prepared"] = _prepared_steps(policy, rows, steps, rate)
        else:
            for name, first in blocks:
                contestants[name].run(block(first), times[name])
    finally:
        if collecting:
            gc.enable()

    report: dict[str, Any] = {
        "backend": policy.backend,
        "device": policy.device,
        "instruction_set": policy.instruction_set,
        **policy._tolerances._asdict(),
        "processor": processor(),
        "steps": steps,
        "onnxruntime": None,
        "prepared": None,
        "speedup": None,
        **pacing,
    }
    for name, taken in times.items():
        median, p99, most = (np.percentile(taken, [50, 99, 100]) / 1000).tolist()
        report[name] = {"median_us": median, "p99_us": p99, "max_us": most}
    if report["onnxruntime"]:
        report["speedup"] = report["onnxruntime"]["median_us"] / report["td3"]["median_us"]
    if policy.device != "cpu":
        report |= crossover.compare(policy, Policy(policy.path), observations)
    return report
