"""Real policy files beside each runtime, from Python: their steps, and loading one."""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import _contestants as native
import numpy as np

from benchmarks.latency import peers, steps
from benchmarks.latency.race import (
    Call,
    Condition,
    Contestant,
    DisagreementError,
    Figures,
    expect_agreement,
    race,
)
from benchmarks.latency.runtimes import RUNTIMES, ConversionError
from td3_serve import Policy, _core
from td3_serve._bench import latency as bench
from td3_serve._shared.observation import Floats
from td3_train._importers import Options, import_policy


def imported(source: Path, scratch: Path) -> Path:
    """With its spec if it has one. All contestants get this file, or what they convert it to."""
    manifest = source.with_name("manifest.json")
    entries = json.loads(manifest.read_text()) if manifest.exists() else []
    entry: dict[str, Any] = next((entry for entry in entries if entry["file"] == source.name), {})
    options = Options(
        action_output=entry.get("action_output"),
        state=[f"{fed}={feeding}" for fed, feeding in entry.get("state", {}).items()],
        spec=next(source.parent.glob(f"{source.stem}.spec.toml"), None),
        raw=True,
    )
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        import_policy(source, scratch / source.name, options)
    return scratch / source.name


def observations(path: Path) -> Floats:
    """Random ones. Where no robot answers unstable memory, only small ones keep it from growing."""
    contract = _load(path).contract
    rows = bench._sample_observations(contract, 1024)
    if contract._memory_kind == "unstable":
        rows = rows.mean(0) + (rows - rows.mean(0)) / 20
    return rows


def _load(path: Path) -> Policy:
    with warnings.catch_warnings(action="ignore"):
        return Policy(path, "native")


def runtimes(path: Path, rows: Floats) -> Iterator[tuple[str, Call]]:
    """Those that can convert the file, and then agree with td3 on it."""
    policy = _load(path)
    expected = policy(rows[:16], np.zeros((16, policy.contract.state_size), np.float32))[0]
    for name, make in RUNTIMES.items():
        try:
            peer = make(path)
            expect_agreement(name, peer, rows[:16], expected, 1e-4 * max(1, abs(expected).max()))
        except (ConversionError, DisagreementError) as error:
            print(f"{path.stem} is raced without {name}: {error}", file=sys.stderr)
        else:
            yield f"python {name}", peer


def _measure(path: Path, effort: float) -> Figures:
    rows, plan = observations(path), _core.PolicyFile(path.read_bytes()).plan()
    weights = sum(step["weights"].size for step in plan["steps"] if step["kind"] == "dense")
    contestants: dict[str, Contestant] = {
        "c++ td3": native.td3(str(path)),
        "c++ read once": steps.read_once(weights, rows),
        "python td3": steps.in_python(_load(path)),
        **dict(runtimes(path, rows)),
    }
    figures = steps.net_of_clock(contestants, rows, Condition(max(1, round(40 * effort)), 250, 25))
    return figures | {"weights": {"MB": 4e-6 * weights}}


def measure(folder: Path, scratch: Path, effort: float) -> dict[str, Figures]:
    sources = sorted([*folder.glob("*.onnx"), *folder.parent.glob("deploy/twist2-g1.onnx")])
    return {source.stem: _measure(imported(source, scratch), effort) for source in sources}


def loading(path: Path, effort: float) -> Figures:
    nothing = np.zeros((1, 0), np.float32)
    contestants = {
        "td3": Call(nothing, Policy, (path,)),
        "onnxruntime": Call(nothing, peers.session, (path,)),
    }
    return race(contestants, nothing, Condition(max(2, round(300 * effort)), calls=1, warm_up=0))
