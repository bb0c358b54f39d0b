"""The client, against real servers in this process and against scripted ones."""

import json
import os
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from graphs import episode, nodes_of, normal, onnx_model, saved
from servers import (
    ACTION,
    CONTRACT,
    FAULT,
    HEADER,
    PATIENCE,
    TCP,
    eventually,
    frame,
    read_frame,
    read_to_end,
    receive,
    scripted,
)

from td3_serve import Client, Fault, Policy, PolicyError, Runner, StepError, read_recording
from td3_serve.realtime import FixedRate
from td3_serve.server import Limits, Server
from td3_train import export


class Frames:
    """A server's side of tcp://, a line at a time."""

    def __init__(self, connection, contract):
        self.connection, self.checksum = connection, int(contract.checksum[-16:], 16)
        text = json.dumps(contract.metadata).encode()
        connection.sendall(frame(CONTRACT, self.request(), self.checksum, text))

    def request(self):
        return read_frame(self.connection)[1]

    def action(self, label, value):
        return frame(ACTION, label, self.checksum, struct.pack("<f", value))


class Http:
    """The same for http://."""

    def __init__(self, connection, contract):
        self.connection, self.checksum = connection, contract.checksum
        for document in ({"models": ["policy"]}, {"metadata": contract.metadata}):
            self.request()
            connection.sendall(self.response(document))

    def request(self):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += receive(self.connection, 1)
        fields = dict(line.split(": ") for line in head.decode().splitlines()[1:-1])
        body = receive(self.connection, int(fields.get("Content-Length", 0)))
        return body and json.loads(body[: int(fields["Inference-Header-Content-Length"])])["id"]

    def response(self, document, tensors=b""):
        text = json.dumps(document).encode()
        sizes = b"Content-Length: %d\r\nInference-Header-Content-Length: %d\r\n\r\n"
        return b"HTTP/1.1 200 OK\r\n" + sizes % (len(text + tensors), len(text)) + text + tensors

    def action(self, label, value):
        document = {"id": label, "parameters": {"checksum": self.checksum}}
        return self.response(document, struct.pack("<f", value))


@pytest.fixture(params=["tcp", "http"])
def play(request, policy_file):
    """Runs scripts, each of which gets a connection that has been greeted."""
    peer, contract = {"tcp": Frames, "http": Http}[request.param], Policy(policy_file).contract
    return lambda *scripts: scripted(
        request.param, *(lambda c, script=script: script(peer(c, contract)) for script in scripts)
    )


@pytest.mark.parametrize("sent_in_time", [0, 10, HEADER.size + 2, -1])
def test_a_late_reply_is_dropped(play, sent_in_time):
    missed = threading.Event()

    def script(peer):
        late = peer.action(peer.request(), 1.5)
        peer.connection.sendall(late[:sent_in_time])
        missed.wait(PATIENCE)
        peer.connection.sendall(late[sent_in_time:])
        peer.connection.sendall(peer.action(peer.request(), -0.5))

    with play(script) as url, Client(url, 1.0, "hold") as client:
        assert client.step([1, 0, 0]).tolist() == [0]
        assert client.status.fault == Fault.missed_deadline
        missed.set()
        assert client.step([0, 1, 0]).tolist() == [-0.5]
        assert client.status.ok


def test_a_server_that_trickles_cannot_stretch_the_deadline(play):
    def script(peer):
        with suppress(OSError):
            for byte in peer.action(peer.request(), 1.5):
                peer.connection.sendall(bytes([byte]))
                time.sleep(0.05)

    with play(script) as url, Client(url, 0.3, "hold") as client:
        assert client.step([1, 0, 0]).tolist() == [0]
        assert client.status.fault == Fault.missed_deadline


def test_a_connection_that_has_gone_silent_is_replaced(play):
    def unplugged(peer):
        read_to_end(peer.connection)

    def back(peer):
        with suppress(EOFError, OSError):
            while True:
                peer.connection.sendall(peer.action(peer.request(), 1.5))

    def answered():
        client.reset()
        return client.step([1, 0, 0]).tolist() == [1.5]

    with play(unplugged, back) as url, Client(url, 0.3, "hold") as client:
        eventually(answered)


def test_the_guard_stands_between_a_server_and_the_robot(play):
    def script(peer):
        for value in (99, float("nan")):
            peer.connection.sendall(peer.action(peer.request(), value))
        peer.request()
        peer.connection.sendall(b"nonsense" * 9)

    with play(script) as url, Client(url, PATIENCE, "hold") as client:
        for fault in (Fault.none, Fault.non_finite_action, Fault.backend_failed):
            assert (client.step([1, 0, 0]).tolist(), client.status.fault) == ([2], fault)


@pytest.mark.parametrize(
    ("kind", "other_checksum", "payload"),
    [(ACTION, 0, bytes(8)), (ACTION, 1, bytes(4)), (FAULT, 0, bytes(8)), (CONTRACT, 1, b"{}")],
)
def test_a_reply_that_is_not_this_policys_action_is_a_fault(
    policy_file, kind, other_checksum, payload
):
    def script(connection):
        peer = Frames(connection, Policy(policy_file).contract)
        connection.sendall(frame(kind, peer.request(), peer.checksum ^ other_checksum, payload))

    with scripted("tcp", script) as url, Client(url, PATIENCE, "hold") as client:
        client.step([1, 0, 0])
        assert client.status.fault == Fault.backend_failed


def test_ctrl_c_ends_a_wait(play):
    def script(peer):
        peer.request()
        while not interrupted.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def interrupt(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    interrupted = threading.Event()
    before = signal.signal(signal.SIGUSR1, interrupt)
    with play(script) as url, Client(url, 3600, "hold") as client, pytest.raises(KeyboardInterrupt):
        client.step([1, 0, 0])
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("backend", ["native", "onnxruntime", "torchscript"])
def test_clients_side_by_side_get_what_a_runner_gets(memory_file, url, backend, tmp_path):
    path = export(memory_file, tmp_path / "p.pt") if backend == "torchscript" else memory_file
    policy = Policy(path, backend)

    def drive(seed):
        with Client(server.urls[0], PATIENCE) as client:
            return [client.step(row) for row in normal(40, 2, seed=seed)]

    with Server(policy, url) as server, ThreadPoolExecutor(6) as pool:
        for seed, actions in enumerate(pool.map(drive, range(6))):
            np.testing.assert_array_equal(actions, episode(policy, normal(40, 2, seed=seed)))


def test_a_spinning_server_also_answers_those_that_it_does_not_spin_for(summers, urls):
    with Server(summers[1], urls["unix"], spin=True):
        clients = [Client(urls["unix"], PATIENCE) for _ in range(os.cpu_count() + 1)]
        for total in range(1, 50):
            for client in clients:
                assert client.step([1, 0, -1]).tolist() == [total, 0, -total]


def test_a_large_observation_crosses_whole(url, tmp_path):
    model = onnx_model(nodes_of("y = Neg x"), {"x": [1, 300_000]}, {"y": None})
    with Server(saved(model, tmp_path / "p.onnx"), url) as server:
        client = Client(server.urls[0], PATIENCE)
        for row in normal(2, 300_000):
            np.testing.assert_array_equal(client.step(row), -row)


def test_send_now_and_collect_later(summers, url):
    with Server(summers[1], url) as server, Client(server.urls[0], PATIENCE, "hold") as client:
        observation, out = np.float32([1, 2, 3]), np.zeros(3, np.float32)
        client.send(observation)
        observation[:] = np.nan  # it has been copied
        statistics = server._service.repository.find(None).statistics.values()
        eventually(lambda: any(sum(each.buckets) for each in statistics))  # before it is collected
        with pytest.raises(RuntimeError, match="collect"):
            client.step([0, 0, 0])
        assert client.collect(out) is out
        assert out.tolist() == [1, 2, 3]
        with pytest.raises(RuntimeError, match="no step"):
            client.collect()

        client.send(observation)
        assert client.collect().tolist() == [1, 2, 3]
        assert client.status.fault == Fault.non_finite_observation
        client.send([5, 5, 5])
        client.reset()
        assert client.step([1, 1, 1]).tolist() == [1, 1, 1]


def test_an_action_that_is_collected_after_its_deadline_is_stale(summers, url):
    with Server(summers[1], url) as server, Client(server.urls[0], 1.0, "hold") as client:
        client.send([5, 5, 5])
        time.sleep(1.0)
        assert client.collect().tolist() == [0, 0, 0]
        assert client.status.fault == Fault.missed_deadline
        assert client.step([1, 1, 1]).tolist() == [1, 1, 1]


def test_reconnecting_takes_no_step(summers, url):
    with Server(summers[1], url, limits=Limits(idle=0.1)) as first:
        client = Client(url := first.urls[0], PATIENCE)
        assert client.step([1, 1, 1]).tolist() == [1, 1, 1]
        eventually(lambda: not first._service.listeners[0].connections)
        assert client.step([1, 1, 1]).tolist() == [2, 2, 2]
    with Server(summers[1], url):
        client.send([1, 1, 1])
        assert client.collect().tolist() == [3, 3, 3]
    client.close()
    with pytest.raises(StepError, match="client is closed"):
        client.step([1, 1, 1])


def test_a_server_that_comes_back_with_another_policy(summers, policy_file, url, tmp_path):
    order = {"action_names": ["toe", "knee", "hip"]}
    with Server(summers[1], url) as first:
        client = Client(url := first.urls[0], PATIENCE, record_steps=8, **order)
        assert client.step([1, 2, 3]).tolist() == [3, 2, 1]
    with Server(policy_file, url):
        for _ in range(2):
            with pytest.raises(StepError, match=r"another policy now, and .* 1 actions"):
                client.step([1, 2, 3])
    with Server(summers[1], url):
        assert client.step([1, 2, 3]).tolist() == [6, 4, 2]
    with Server(summers[2], url):  # it fits, and starts with an empty memory
        assert client.step([10, 20, 30]).tolist() == [60, 40, 20]
    assert client.contract.checksum == Policy(summers[2]).contract.checksum
    assert client.extras["stiffness"].tolist() == [6, 4, 2]
    assert client.counters[:3] == (5, 3, 2)
    assert client.counters.swaps == 1
    client.dump(tmp_path / "steps.td3")
    assert len(read_recording(tmp_path / "steps.td3")) == 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_a_connection_of_its_own(doubler, url):
    def all_right(value):
        return all(client.step([value, n, 0]).tolist() == [2 * value, 2 * n, 0] for n in range(200))

    with Server(doubler, url) as server, Client(server.urls[0], PATIENCE) as client:
        if not (child := os.fork()):
            try:
                os._exit(0 if all_right(1) else 1)
            finally:
                os._exit(2)
        assert all_right(2)
        assert os.waitpid(child, 0)[1] == 0


def test_several_policies_go_by_name(summers, policy_file, url):
    with Server({"one": summers[1], "zwei ü?": summers[2], "other": policy_file}, url) as server:
        (url,) = server.urls
        assert Client(url, PATIENCE, policy="one").step([1, 1, 1]).tolist() == [1, 1, 1]
        assert Client(url, PATIENCE, policy="zwei ü?").step([1, 1, 1]).tolist() == [2, 2, 2]
        for name in (None, "three"):
            with pytest.raises(PolicyError, match="name one of the policies 'one', 'zwei"):
                Client(url, policy=name)


def test_no_server_is_a_policy_error(policy_file, url):
    with Server(policy_file, url) as server:
        (url,) = server.urls
    with pytest.raises(PolicyError, match="Is `td3 serve` running"):
        Client(url)


@pytest.mark.parametrize("scheme", ["tcp", "http"])
def test_a_silent_server_is_a_policy_error(scheme):
    with scripted(scheme, read_to_end) as url, pytest.raises(PolicyError, match="no answer in"):
        Client(url, connect_timeout=0.1)


def test_the_wrong_scheme_is_named(policy_file):
    with Server(policy_file, TCP) as server, pytest.raises(PolicyError, match="not speak HTTP"):
        Client(server.urls[0].replace("tcp", "http"))


def test_a_client_that_repeats_its_action_does_not_ask(summers, url):
    options = {"control_period": 0.005, "max_change": 1}
    local = Runner(summers[1], **options)
    with Server(summers[1], url) as server, Client(server.urls[0], PATIENCE, **options) as client:
        for row in normal(12, 3):
            np.testing.assert_array_equal(client.step(row), local.step(row))
        statistics = server._service.repository.find(None).statistics.values()
        assert sum(sum(each.buckets) for each in statistics) == 3


def test_preparing_changes_no_action_and_needs_no_server(summers, url):
    with Server(summers[1], url) as server:
        client, rate = Client(server.urls[0], PATIENCE), FixedRate(0.001)
        for count in range(1, 30):
            rate.wait(client)
            client.send([1, 2, 3])
            client.prepare()
            assert client.collect().tolist() == [count, 2 * count, 3 * count]
            client.prepare()
    with client:
        for _ in range(3):
            client.prepare()
        assert (client.counters.steps, client.status.ok) == (29, True)
