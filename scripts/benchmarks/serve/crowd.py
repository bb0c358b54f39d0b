"""64 control loops at 50 Hz, each in a process of its own, with and without a nuisance."""

import http.client
import json
import multiprocessing
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.serve.process import Running, serving
from td3_serve import Client, Policy
from td3_serve._protocol.address import Address
from td3_serve._shared.observation import Floats
from td3_serve.server import Limits

CLIENTS = ["unix"] * 30 + ["tcp"] * 30 + ["http"] * 4
PERIOD, DEADLINE = 0.02, 0.01
_FORK = multiprocessing.get_context("fork")

# It runs until the time given, and returns how many requests it made.
Nuisance = Callable[[Running, Path, Floats, float], int]


def _control(url: str, rows: Floats, expected: Floats, start: float, cycles: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    with Client(url, DEADLINE, "hold", hold_steps=cycles, connect_timeout=60) as client:
        for cycle in range(cycles):
            due, row = start + cycle * PERIOD, cycle % len(rows)
            time.sleep(max(0, due - time.monotonic()))
            began = time.monotonic()
            action = client.step(rows[row])
            counts["returned late"] += time.monotonic() - began > DEADLINE
            counts["missed"] += not client.status.ok
            counts["wrong"] += client.status.ok and action.tobytes() != expected[row].tobytes()
            counts["woke late"] += began - due > DEADLINE  # the machine's doing, not the server's
    return counts + Counter(steps=cycles)


def stall(server: Running, _: Path, __: Floats, end: float) -> int:
    """Begins a request on every transport, and a new one each second."""
    beginnings = {"unix": b"TD3F\1\0\1", "tcp": b"TD3F\1\0\1", "http": b"POST /v2/mod"}
    count = 0
    with ExitStack() as stack:
        while time.monotonic() < end:
            for scheme, url in server.urls.items():
                family, target = Address.parse(url).resolve()
                connection = stack.enter_context(socket.socket(family))
                connection.connect(target)
                connection.sendall(beginnings[scheme])
                count += 1
            time.sleep(1)
    return count


def keep_busy(_: Running, __: Path, ___: Floats, end: float) -> int:
    """For comparison with the floods: it takes a processor too, but leaves the server alone."""
    while time.monotonic() < end:
        pass
    return 0


def _flood(server: Running, policy: Path, body: bytes, headers: dict[str, str], end: float) -> int:
    address, count = Address.parse(server.urls["http"]), 0
    connection = http.client.HTTPConnection(address.host, address.port)
    while time.monotonic() < end:
        connection.request("POST", f"/v2/models/{policy.stem}/infer", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read())
        response.read()
        count += 1
    return count


def _batch(rows: Floats, **content: Any) -> dict[str, Any]:
    return {"inputs": [{"name": "obs", "datatype": "FP32", "shape": rows.shape, **content}]}


def flood_json(server: Running, policy: Path, rows: Floats, end: float) -> int:
    rows = rows[: Limits.batch]
    return _flood(server, policy, json.dumps(_batch(rows, data=rows.tolist())).encode(), {}, end)


def flood_binary(server: Running, policy: Path, rows: Floats, end: float) -> int:
    rows = rows[: Limits.batch]
    document = _batch(rows, parameters={"binary_data_size": rows.nbytes})
    text = json.dumps(document | {"parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    return _flood(server, policy, text + rows.tobytes(), headers, end)


def measure(
    path: Path, rows: Floats, scratch: Path, seconds: float, nuisance: Nuisance | None = None
) -> dict[str, Any]:
    """Each client has rows of its own, so that a crossed reply is a wrong one."""
    policy, cycles, many = Policy(path, threads=1), round(seconds / PERIOD), len(CLIENTS)
    with serving(path, scratch / "s") as server, _FORK.Pool(many + 1) as pool:
        start = time.monotonic() + 2
        end, phases = start + seconds, np.random.default_rng(0).uniform(0, PERIOD, many).tolist()
        loops = [
            pool.apply_async(
                _control,
                (server.urls[scheme], rows[i::many], policy(rows[i::many]), start + phase, cycles),
            )
            for i, (scheme, phase) in enumerate(zip(CLIENTS, phases, strict=True))
        ]
        bother = pool.apply_async(nuisance, (server, path, rows, end)) if nuisance else None
        process, megabytes, loads = psutil.Process(server.pid), [], []
        for moment in np.linspace(start, end, 11)[:-1] + seconds / 20:
            time.sleep(max(0, moment - time.monotonic()))
            megabytes.append(round(process.memory_info().rss / 1e6, 1))
            loads.append(process.cpu_percent())

        counts: dict[str, Counter[str]] = {scheme: Counter() for scheme in CLIENTS}
        for scheme, loop in zip(CLIENTS, loops, strict=True):
            counts[scheme] += loop.get()
        return {
            "seconds": seconds,
            "counts": counts,
            "server_megabytes": megabytes,
            "server_cpu_percent": round(float(np.mean(loads[1:])), 1),
            "nuisance_requests": bother.get() if bother else 0,
        }
