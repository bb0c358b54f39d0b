import json
import os
import signal
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import TD3

from td3_serve import Client, Fault, Policy, PolicyError, Runner, StepError
from td3_serve.address import Address
from td3_serve.server import Server

# From docs/serving.md, not from the code.
HEADER = struct.Struct("<4sHHIIQ")
HELLO, CONTRACT, STEP, ACTION, FAULT, ERROR = range(1, 7)


def frame(kind, sequence=1, checksum=0, payload=b"", version=1):
    return HEADER.pack(b"TD3F", version, kind, len(payload), sequence, checksum) + payload


def read_frame(connection):
    _, _, kind, length, sequence, checksum = HEADER.unpack(
        connection.recv(HEADER.size, socket.MSG_WAITALL)
    )
    payload = b""
    while len(payload) < length:
        payload += connection.recv(length - len(payload))
    return kind, sequence, checksum, payload


def connect(url):
    return socket.create_connection(("127.0.0.1", Address.parse(url).port), timeout=30)


@pytest.fixture
def server(policy_file):
    with Server(Policy(policy_file), "tcp://127.0.0.1:0") as running:
        yield running


@contextmanager
def scripted_server(policy_file, script):
    """Says hello as a real server does, and then leaves the connection to `script`."""
    contract = Policy(policy_file).contract
    checksum = int(contract.checksum[-16:], 16)

    def serve():
        with listener.accept()[0] as connection:
            sequence = read_frame(connection)[1]
            connection.sendall(
                frame(CONTRACT, sequence, checksum, json.dumps(contract.metadata).encode())
            )
            script(connection, lambda s, a: frame(ACTION, s, checksum, struct.pack("<f", a)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        thread.join(30)


@pytest.mark.parametrize("sent_in_time", [0, 10, HEADER.size + 2])
def test_r6_a_late_reply_is_dropped(policy_file, sent_in_time):
    def script(connection, action):
        late = action(read_frame(connection)[1], 1.5)
        connection.sendall(late[:sent_in_time])
        second = read_frame(connection)[1]  # comes only once the first deadline has passed
        connection.sendall(late[sent_in_time:] + action(second, -0.5))

    with scripted_server(policy_file, script) as url, Client(url, 1.0, "hold") as client:
        assert client.step([1, 0, 0]).tolist() == [0]
        assert client.status.fault == Fault.missed_deadline
        assert client.step([0, 1, 0]).tolist() == [-0.5]
        assert client.status.ok


def test_the_client_guards_against_what_a_server_sends(policy_file):
    def script(connection, action):
        for value in (99, float("nan")):
            connection.sendall(action(read_frame(connection)[1], value))

    with scripted_server(policy_file, script) as url, Client(url, 30, "hold") as client:
        assert client.step([1, 0, 0]).tolist() == [2]
        assert client.step([1, 0, 0]).tolist() == [2]
        assert client.status.fault == Fault.non_finite_action


def test_a_client_on_plain_sockets_works_from_the_docs(server, policy_file):
    with connect(server.urls[0]) as connection:
        connection.sendall(frame(HELLO, 7, payload=b"{}"))
        kind, sequence, checksum, payload = read_frame(connection)
        assert (kind, sequence, json.loads(payload)["td3.action_size"]) == (CONTRACT, 7, "1")
        for byte in frame(STEP, 8, checksum, struct.pack("<3f", 1, 0, 2)):
            connection.sendall(bytes([byte]))
        assert read_frame(connection) == (
            ACTION,
            8,
            checksum,
            Runner(policy_file).step([1, 0, 2]).tobytes(),
        )
        connection.sendall(frame(STEP, 9, checksum, struct.pack("<3f", 1, 0, np.nan)))
        assert read_frame(connection) == (FAULT, 9, checksum, struct.pack("<Ii", 1, 2))


@pytest.mark.parametrize(
    ("request_bytes", "words"),
    [
        (b"GET / HTTP/1.1\r\n", b"does not speak"),
        (frame(HELLO, version=2), b"version 2"),
        (frame(ACTION), b"kind 4"),
        (HEADER.pack(b"TD3F", 1, STEP, 2**32 - 1, 1, 0), b"past the limit"),
    ],
)
def test_a_bad_frame_gets_an_error_and_the_server_goes_on(server, request_bytes, words):
    with connect(server.urls[0]) as stalled, connect(server.urls[0]) as connection:
        stalled.sendall(frame(STEP)[:9])
        connection.sendall(request_bytes)
        kind, _, _, payload = read_frame(connection)
        assert (kind, words in payload) == (ERROR, True)
        with Client(server.urls[0], 30) as client:
            assert client.step([1, 0, 0]).shape == (1,)


def test_a_restarted_server_finds_the_memory_with_the_client(memory_file, policy_file):
    policy, local = Policy(memory_file), Runner(memory_file)
    with Server(policy, "tcp://127.0.0.1:0") as first:
        (url,) = first.urls
        client = Client(url, 30)
        np.testing.assert_array_equal(client.step([1, 2]), local.step([1, 2]))
    with client:
        with pytest.raises(StepError, match="deadline"):
            client.step([3, 4])
        with Server(policy, url):
            np.testing.assert_array_equal(client.step([5, 6]), local.step([5, 6]))
        with pytest.raises(StepError, match="deadline"):
            client.step([3, 4])
        with Server(Policy(policy_file), url), pytest.raises(StepError, match="another policy"):
            client.step([3, 4])


def test_no_server_is_a_policy_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(PolicyError, match="Is `td3 serve` running"):
            Client(f"tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_loopback_is_the_default_and_more_must_be_asked_for(server, policy_file):
    assert Address.parse("tcp://:99") == Address("127.0.0.1", 99)
    with pytest.raises(ValueError, match="--insecure"):
        Server(Policy(policy_file), "tcp://0.0.0.0:0")
    with pytest.raises(ValueError, match="cannot listen"):
        Server(Policy(policy_file), server.urls[0])
    with pytest.raises(ValueError, match="not an address"):
        Client("localhost:7733")


def test_the_command_serves_and_a_frozen_server_misses_deadlines(policy_file):
    command = [TD3, "serve", policy_file, "--listen", "tcp://127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with Client(process.stdout.readline().split()[-1], 1.0, "hold") as client:
                first = client.step([1, 0, 0])
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                np.testing.assert_array_equal(client.step([0, 1, 5]), first)
                assert client.status.fault == Fault.missed_deadline
                process.send_signal(signal.SIGCONT)
                np.testing.assert_array_equal(
                    client.step([0, -1, -5]), Runner(policy_file).step([0, -1, -5])
                )
                process.terminate()
                assert process.wait(30) == 0
        finally:
            process.kill()
