"""One observation at a time: every contestant on one network."""

from dataclasses import replace
from pathlib import Path

import _contestants as native
import numpy as np
import onnxruntime

from benchmarks.latency import peers
from benchmarks.latency.networks import Network
from benchmarks.latency.race import (
    Call,
    Condition,
    Contestant,
    Figures,
    expect_agreement,
    fastest,
    race,
)
from benchmarks.latency.runtimes import RUNTIMES, litert_int8
from td3_serve import Policy, Runner, instruction_sets
from td3_serve._shared.observation import Floats

# Wide enough that every layer takes the format.
_TOLERANCES = {"float16": 0.02, "int8": 0.2}
_FLOAT32_TOLERANCE = 1e-4
_TRIAL = Condition(turns=10, calls=200, warm_up=20)


def conditions(effort: float) -> dict[str, Condition]:
    full = {"warm": Condition(200, 250, 25), "evicted": Condition(100, 10, 0, native.evict_caches)}
    return {name: replace(c, turns=max(1, round(c.turns * effort))) for name, c in full.items()}


def read_once(weights: int, rows: Floats) -> Contestant:
    return fastest(native.read_once(weights), rows, _TRIAL)


def in_python(policy: Policy) -> Call:
    contract, runner = policy.contract, Runner(policy)
    buffer = np.zeros(contract.observation_size, np.float32)
    return Call(
        buffer, runner.step, (buffer, np.zeros(contract.action_size, np.float32)), kept=runner
    )


def _formats(network: Network, instruction_set: str = "") -> dict[str, Contestant]:
    make, path = native.td3, str(network.path)
    found = {"": make(path, instruction_set)}
    for name, most in _TOLERANCES.items():
        found[f" {name}"] = make(path, instruction_set, **{f"{name}_tolerance": most})
    return found


def _onnx_runtime_in_cpp(network: Network) -> Contestant:
    library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    inputs, *_, outputs = network.sizes
    found: Contestant = native.onnxruntime(str(library), str(network.path), inputs, outputs)
    return found


def _reduced(network: Network) -> dict[str, Contestant]:
    path = network.path
    return {f"c++ td3{name}": each for name, each in _formats(network).items() if name} | {
        "python td3 int8": in_python(Policy(path, int8_tolerance=_TOLERANCES["int8"])),
        "python litert int8": litert_int8(path),
    }


def _in_cpp(network: Network) -> dict[str, Contestant]:
    rows = network.observations
    layers = [native.Layer(w, b, getattr(native.Activation, kind)) for w, b, kind in network.layers]
    found = {
        "c++ td3": native.td3(str(network.path), ""),
        "c++ onnxruntime": _onnx_runtime_in_cpp(network),
        "c++ eigen": fastest(native.eigen(layers), rows, _TRIAL),
        "c++ read once": read_once(network.weight_count(), rows),
    }
    if (needed := network.weight_count(only_active=True)) < network.weight_count():
        found["c++ read the active"] = read_once(needed, rows)
    return found


def _in_python(network: Network) -> dict[str, Contestant]:
    path, buffer = network.path, np.zeros((1, network.sizes[0]), np.float32)
    found: dict[str, Contestant] = {
        "python td3": in_python(Policy(path, "native")),
        **{f"python {name}": make(path) for name, make in RUNTIMES.items()},
        "python torchscript": peers.torchscript(network, buffer),
        "python numpy": peers.numpy(network, buffer),
    }
    if network.layers[-1].activation == "tanh":
        found["python stable-baselines3"] = peers.stable_baselines3(network, buffer)
    return found


def _checked(contestants: dict[str, Contestant], network: Network) -> dict[str, Contestant]:
    rows = network.observations[:64]
    for name, contestant in contestants.items():
        tolerance = _TOLERANCES.get(name.split()[-1], _FLOAT32_TOLERANCE)
        tolerance *= 3 if name == "python litert int8" else 1  # its inputs have 8 bits too
        if not name.startswith("c++ read "):
            expect_agreement(name, contestant, rows, network.reference(rows), tolerance)
    return contestants


def net_of_clock(contestants: dict[str, Contestant], rows: Floats, condition: Condition) -> Figures:
    """Each language's clock is timed around an empty call, and its median taken off."""
    empty = Call(np.zeros(rows.shape[1], np.float32), ().__len__)
    clocks = {"c++ clock": native.nothing(), "python clock": empty}
    figures = race(contestants | clocks, rows, condition)
    costs = {name.split()[0]: figures.pop(name)["median"] for name in clocks}
    return {
        name: {key: value - costs[name.split()[0]] for key, value in statistics.items()}
        for name, statistics in figures.items()
    }


def measure(
    network: Network, under: dict[str, Condition], reduced: bool = False
) -> dict[str, Figures]:
    """With `reduced`, also in float16 and int8."""
    found = _in_cpp(network) | _in_python(network) | (_reduced(network) if reduced else {})
    contestants, rows = _checked(found, network), network.observations
    return {name: net_of_clock(contestants, rows, each) for name, each in under.items()}


def by_instruction_set(network: Network, condition: Condition) -> Figures:
    contestants = {
        f"c++ td3 {instruction_set}{name}": each
        for instruction_set in instruction_sets()
        for name, each in _formats(network, instruction_set).items()
    }
    return net_of_clock(_checked(contestants, network), network.observations, condition)
