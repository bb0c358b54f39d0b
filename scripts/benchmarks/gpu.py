"""Time the yardstick and training on a GPU: scripts/bench gpu [PART]..."""

import argparse
import json
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks._shared import expect_known, real_policies
from benchmarks.latency import networks, peers
from benchmarks.latency.race import Call, Condition, expect_agreement, fastest, race
from td3_serve import Policy, Runner
from td3_serve._bench import crossover
from td3_serve._bench.latency import processor
from td3_serve._runtime import tensors
from td3_serve._shared.observation import Floats
from td3_train import train
from td3_train._arrays import gpu
from td3_train._run.loop import Progress

Report = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    network: networks.Network
    device: torch.device
    effort: float = 1
    env: str = "HalfCheetah-v5"

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.effort))

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def graphed(self, work: gpu.Work) -> gpu.Work:
        capture = gpu.GraphCapture(self.device)
        for _ in range(3):
            capture.rehearse(work)
        return capture.capture(work)


def _torchscript_steps(setting: Setting, buffer: Floats) -> list[Call]:
    """From the host to the host, with pinned buffers and with plain copies."""
    network, device = setting.network, setting.device
    there = torch.zeros(1, len(buffer), device=device)
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        module = torch.jit.freeze(torch.jit.trace(peers.sequential(network).to(device), there))
    pins = device.type == "cuda"
    row = torch.zeros(1, len(buffer), pin_memory=pins)
    out = torch.zeros(1, network.sizes[-1], pin_memory=pins)
    stream, plain = torch.cuda.current_stream(device), torch.from_numpy(buffer)[None]

    def pinned() -> None:
        out.copy_(module(there.copy_(row, non_blocking=True)), non_blocking=True)
        stream.synchronize()

    return [
        Call(row.numpy(), pinned, (), out.numpy()),
        Call(buffer, lambda: module(plain.to(device)).cpu()),
    ]


def step(setting: Setting) -> Report:
    network, rows = setting.network, setting.network.observations
    buffer, out = np.zeros_like(rows[0]), np.zeros(network.sizes[-1], np.float32)
    contestants: dict[str, Any] = {
        f"td3 on {name}": Call(
            buffer, Runner(Policy(network.path, "native", name)).step, (buffer, out)
        )
        for name in ("cuda", "cpu")
    }
    with torch.inference_mode():
        ways: list[Any] = _torchscript_steps(setting, buffer)
        contestants["torchscript"] = fastest(ways, rows, Condition(2, setting.scaled(200), 20))
        for name, contestant in contestants.items():
            expect_agreement(name, contestant, rows[:32], network.reference(rows[:32]), 1e-4)
        figures = race(contestants, rows, Condition(setting.scaled(40), setting.scaled(250), 20))
    ours = figures["td3 on cuda"]["median"]
    return {
        "microseconds": figures,
        "targets": {
            "under 15 us": ours,
            "3 times TorchScript": figures["torchscript"]["median"] / ours,
        },
    }


def batch(setting: Setting) -> Report:
    """Calls follow each other without a wait, as in a simulator's loop. Both are in float32."""
    network, calls = setting.network, setting.scaled(100)
    rows = torch.tensor(network.observations, device=setting.device)
    policy, module = Policy(network.path, "native", "cuda"), peers.sequential(network).to(rows)
    results: dict[str, torch.Tensor] = {}

    def keeping(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> gpu.Work:
        return lambda: results.update({name: function(rows)})

    contestants = {
        "td3": keeping("td3", policy),
        "torch": keeping("torch", module),
        "torch as a graph": setting.graphed(keeping("torch as a graph", module)),
    }
    if rows.is_cuda:
        contestants["td3 as a graph"] = setting.graphed(keeping("td3 as a graph", policy))
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(setting.scaled(30)):
        for name, work in contestants.items():
            setting.wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            setting.wait()
            times[name].append(1e6 * (time.perf_counter() - start) / calls)
    expected = network.reference(network.observations)
    for name, result in results.items():
        np.testing.assert_allclose(result.cpu().numpy(), expected, atol=1e-4, err_msg=name)
    medians = {name: float(np.median(taken)) for name, taken in times.items()}
    leads = {
        f"{name}, 2 times torch's graph": medians["torch as a graph"] / median
        for name, median in medians.items()
        if name.startswith("td3")
    }
    return {"rows": len(rows), "microseconds": medians, "targets": leads}


def _train(setting: Setting, uses_graphs: bool) -> dict[str, float]:
    first, count, clock = 1100, setting.scaled(5000), []

    def watch(progress: Progress) -> None:
        if progress.step in (first, first + count):
            setting.wait()
            clock.append(time.perf_counter())

    options: Report = {
        "warmup_steps": 1000,
        "eval_episodes": 0,
        "batch_size": 256,
        "device": "cuda",
        "executor": "auto" if uses_graphs else "torch",
    }
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            setting.env, steps=first + count, out=folder, callback=watch, progress=False, **options
        )
    start = time.perf_counter()
    for _ in range(count):
        run.agent.update()
    setting.wait()
    update = (time.perf_counter() - start) / count
    return {"steps_per_second": count / (clock[1] - clock[0]), "update_us": 1e6 * update}


def training(setting: Setting) -> Report:
    graphed, eager = _train(setting, True), _train(setting, False)
    targets = {
        "4 times the eager update": eager["update_us"] / graphed["update_us"],
        "1,500 steps a second": graphed["steps_per_second"],
    }
    return {"env": setting.env, "graphed": graphed, "eager": eager, "targets": targets}


def sizes(setting: Setting) -> Report:
    path, rows = setting.network.path, setting.network.observations
    return crossover.compare(Policy(path, "native", "cuda"), Policy(path), rows)


PARTS = {part.__name__: part for part in (step, batch, training, sizes)}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--effort", type=float, default=1, help="scales the time taken")
    parser.add_argument("--json", type=Path, default=Path("build/gpu.json"), metavar="FILE")
    options = parser.parse_args()
    expect_known(parser, "part", options.parts, PARTS)
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    folder = real_policies(parser)

    torch.set_float32_matmul_precision("highest")  # some images turn TF32 on
    setting = Setting(networks.yardstick(folder), tensors.torch_device(0), options.effort)
    report: Report = {
        "gpu": torch.cuda.get_device_name(),
        "processor": processor(),
        "torch": torch.__version__,
    }
    failed = []
    for name in options.parts or PARTS:
        try:
            report[name] = PARTS[name](setting)
        except Exception:  # time on a GPU is scarce, so the other parts still run
            failed.append(name)
            report[name] = {"error": traceback.format_exc()}
        print(name, json.dumps(report[name], indent=1), flush=True)
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
