"""`td3 serve` in a process of its own, which is frozen, killed and signalled."""

import fcntl
import json
import os
import signal
import stat
import struct
import time
from pathlib import Path

import psutil
import pytest
from programs import td3
from servers import (
    ACTION,
    HTTP,
    PATIENCE,
    STEP,
    TCP,
    Process,
    connect,
    eventually,
    frame,
    greet,
    inference,
    read_frame,
    read_to_end,
)

from td3_serve import Client, Fault, Policy, StepError
from td3_serve.realtime import FixedRate

TIMEOUT = 0.5


@pytest.mark.parametrize("transport", ["unix", "spin", "tcp", "http"])
def test_a_client_rides_through_a_freeze_a_kill_and_a_restart(summers, urls, transport):
    """The action is the sum of the observations that counted, so any stale one would show."""
    flags = ["--spin"] * (transport == "spin")

    def step(value):
        start = time.monotonic()
        action = client.step([value, 0, 0])[0]
        assert time.monotonic() - start < 2 * TIMEOUT  # the slack is for a busy machine
        assert client.status.fault in (Fault.none, Fault.missed_deadline)
        return action, client.status.ok, client.status.latched

    with Process([summers[1]], [urls.get(transport, urls["unix"])], *flags) as first:
        client = Client(first.urls[0], TIMEOUT, "hold", safe_action=-7)
        assert step(1) == (1, True, False)
        first.freeze()
        assert [step(100), step(200)] == [(1, False, False)] * 2
        first.send_signal(signal.SIGCONT)  # it now answers what has been given up
        assert step(2) == (3, True, False)
        first.kill()
        first.wait()
        assert step(300) == (3, False, False)
    with Process([summers[1]], first.urls, *flags) as second:
        assert step(4) == (7, True, False)
        second.freeze()
        assert step(400) == (7, False, False)
        second.kill()
        assert [step(500), step(600), step(700)] == [*[(7, False, False)] * 2, (-7, False, True)]
    with Process([summers[1]], first.urls, *flags):
        assert step(800) == (-7, False, True)
        client.reset()
        assert step(5) == (5, True, False)


def test_a_step_error_names_the_choices(policy_file, url):
    with Process([policy_file], [url]) as server, Client(server.urls[0], 0.05) as client:
        server.freeze()
        with pytest.raises(StepError, match=r"deadline.*fallback='hold' or fallback='safe'"):
            client.step([1, 0, 0])


@pytest.mark.parametrize("transport", ["unix", "tcp", "http", "spin"])
def test_one_client_at_50_hz_costs_little_unless_the_server_spins(policy_file, urls, transport):
    def seconds_used():
        threads = Path(f"/proc/{server.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    spins = transport == "spin"
    with Process([policy_file], [urls.get(transport, urls["unix"])], *["--spin"] * spins) as server:
        client, rate = Client(server.urls[0], PATIENCE), FixedRate(0.02)
        client.step([1, 0, 0])
        start, used = time.monotonic(), seconds_used()
        for _ in range(50):
            rate.wait()
            client.step([1, 0, 0])
        share = (seconds_used() - used) / (time.monotonic() - start)
        if spins:  # on a busy machine it gives way, so its state tells more than its share
            states = [psutil.Process(t.id).status() for t in psutil.Process(server.pid).threads()]
            assert psutil.STATUS_RUNNING in states
        else:
            assert share < 0.05


def test_a_socket_is_its_owners_and_only_a_stale_one_is_taken_over(policy_file, socket_path):
    url = f"unix://{socket_path}"
    with Process([policy_file], [url], umask=0) as first, Client(url, PATIENCE) as client:
        assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
        client.step([1, 0, 0])
        lines = Path(f"/proc/{first.pid}/maps").read_text().splitlines()
        shared = [line.split(maxsplit=5)[-1] for line in lines if line.split()[1] == "rw-s"]
        assert shared == ["/memfd:td3 (deleted)"]  # it has no name that could outlive it
        first.freeze()
        refused = td3("serve", policy_file, "--listen", url)
        assert (refused.returncode, "another server is using it" in refused.stderr) == (2, True)
    with Process([policy_file], [url]) as second:
        assert Client(url, PATIENCE).step([1, 0, 0]).shape == (1,)
        second.terminate()
        assert second.wait(PATIENCE) == 0
    assert os.listdir(socket_path.parent) == []


def test_an_abstract_socket_leaves_no_file(policy_file, tmp_path):
    url = f"unix://@td3-test-{os.getpid()}"
    for _ in range(2):
        with Process([policy_file], [url], cwd=tmp_path):
            assert Client(url, PATIENCE).step([1, 0, 0]).shape == (1,)
    assert os.listdir(tmp_path) == []


def test_sighup_reloads_and_reports_a_bad_file(served_file, summers, policy_file):
    with Process([served_file, policy_file], [TCP]) as server:
        client = Client(server.urls[0], PATIENCE, policy="walk")
        served_file.write_bytes(summers[2].read_bytes()[:-200])
        server.send_signal(signal.SIGHUP)
        assert "ERROR walk was not reloaded" in server.stderr.readline()
        assert "policy is unchanged" in server.stderr.readline()
        assert client.step([1, 1, 1]).tolist() == [1, 1, 1]
        served_file.write_bytes(summers[2].read_bytes())
        server.send_signal(signal.SIGHUP)
        assert f"reloaded: {Policy(summers[2]).contract.checksum}" in server.stderr.readline()
        assert client.step([5, 5, 5]).tolist() == [10, 10, 10]


def test_sigterm_finishes_what_is_in_flight(doubler):
    def refuses_connections():
        try:
            return connect(server.urls[1]).close()
        except ConnectionRefusedError:
            return True

    with (
        Process([doubler], [TCP, HTTP]) as server,
        connect(server.urls[0]) as frames,
        connect(server.urls[0]) as idle,
        connect(server.urls[1]) as http,
    ):
        greet(idle)
        step = frame(STEP, 5, greet(frames), struct.pack("<3f", 1, 2, 3))
        frames.sendall(step[:30])
        body = json.dumps(inference([[1, 2, 3]])).encode()
        head = b"POST /v2/models/imported/infer HTTP/1.1\r\nHost: localhost\r\n"
        head += b"Expect: 100-continue\r\n"
        http.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body))
        assert b"100 Continue" in http.recv(100)

        server.terminate()
        assert read_to_end(idle) == b""
        frames.sendall(step[30:])
        eventually(refuses_connections)
        http.sendall(body)
        assert read_frame(frames)[::3] == (ACTION, struct.pack("<3f", 2, 4, 6))
        assert b'"data": [2,4,6]' in read_to_end(http)
        assert (server.wait(PATIENCE), server.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "tcp://0.0.0.0:0"], "--token-file or TD3_TOKEN"),
        (["--listen", TCP, "--spin"], "--spin needs a unix://"),
        (["--listen", TCP, "--device", "cuda:63"], "cuda:63"),
        (["--listen", TCP, "--backend", "torchscript"], "this is an ONNX file"),
        (["--listen", TCP, "--token-file", "absent"], "absent: No such file"),
        (["--listen", TCP, "--max-batch", "0"], "'batch' cannot be 0"),
    ],
)
def test_a_mistake_is_one_message(policy_file, flags, words):
    done = td3("serve", policy_file, *flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_someones_lock_on_the_folder_does_not_keep_a_server_from_starting(policy_file, socket_path):
    folder = os.open(socket_path.parent, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with Process([policy_file], [f"unix://{socket_path}"]) as server:
        assert len(Client(server.urls[0], PATIENCE).step([1, 0, 0])) == 1
    os.close(folder)
