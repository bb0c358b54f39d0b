"""Who may listen where, and who may ask."""

import os
import socket
import subprocess
import sys

import pytest
import trustme
from programs import output_of
from servers import HTTP, PATIENCE, TCP, Process, fetch, inference

from td3_serve import Client, PolicyError, StepError
from td3_serve._protocol.address import Address
from td3_serve._protocol.tokens import read_token
from td3_serve.server import Server
from td3_serve.server._binding import expect_protection

TOKEN = "c0rrect-h0rse"
HTTPS = "https://127.0.0.1:0"


@pytest.mark.parametrize("scheme", ["tcp", "http", "https"])
def test_beyond_loopback_needs_protection(scheme):
    assert Address.parse(f"{scheme}://:99") == Address(scheme, "127.0.0.1", 99)
    for host in ("0.0.0.0", "::", "192.0.2.1"):
        address = Address(scheme, host, 99)
        expect_protection(address, (host, 99), protected=True)
        with pytest.raises(ValueError, match="--insecure"):
            expect_protection(address, (host, 99), protected=False)


@pytest.mark.parametrize(
    "text",
    ["localhost:7733", "ws://h:1", "tcp://h:port", "tcp://h:1/walk", "unix://", "tcp://a..b:1", ""],
)
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(ValueError, match="not an address"):
        Address.parse(text)


def test_a_server_that_cannot_start_leaves_nothing_open(policy_file, urls, socket_path):
    with Server(policy_file, TCP) as other, pytest.raises(ValueError, match="cannot listen"):
        Server(policy_file, urls["unix"], other.urls[0])
    assert not socket_path.exists()
    socket_path.write_text("notes")
    with pytest.raises(ValueError, match="not a socket"):
        Server(policy_file, urls["unix"])
    assert socket_path.read_text() == "notes"
    with pytest.raises(ValueError, match="both be served as 'policy'"):
        Server([policy_file, policy_file], TCP)
    with pytest.raises(ValueError, match="longer than"):
        Server(policy_file, f"unix:///{'x' * 200}")


@pytest.mark.parametrize("side", ["server", "client"])
def test_another_user_is_turned_away(policy_file, monkeypatch, side):
    """By what the kernel says of the peer, which an abstract socket has to go by."""
    real = socket.socket.getsockopt

    def stranger(self, level, option, *rest):
        found = real(self, level, option, *rest)
        is_ours = option == socket.SO_PEERCRED and bool(self.getsockname()) == (side == "server")
        return (
            found[:4] + (os.geteuid() + 1).to_bytes(4, "little") + found[8:] if is_ours else found
        )

    with Server(policy_file, f"unix://@td3-test-{os.getpid()}") as server:
        Client(server.urls[0]).close()
        monkeypatch.setattr(socket.socket, "getsockopt", stranger)
        with pytest.raises(PolicyError, match="owner" if side == "server" else "another user"):
            Client(server.urls[0])


@pytest.mark.parametrize("source", ["file", "environment"])
def test_the_token_is_asked_for_and_never_shown(doubler, urls, tmp_path, monkeypatch, source):
    (tmp_path / "token").write_text(TOKEN + "\n")
    flags = ["--token-file", tmp_path / "token"] if source == "file" else []
    environment = os.environ | ({} if flags else {"TD3_TOKEN": TOKEN})
    with Process([doubler], urls.values(), *flags, env=environment) as server:
        unix, tcp, http = server.urls
        assert Client(unix, PATIENCE).step([1, 2, 3]).tolist() == [2, 4, 6]
        for url in (tcp, http):
            assert Client(url, PATIENCE, token=TOKEN).step([1, 2, 3]).tolist() == [2, 4, 6]
            for wrong in (None, TOKEN[:-1], TOKEN + "x"):
                with pytest.raises(PolicyError, match=r"the token is wrong or missing$"):
                    Client(url, token=wrong)
        model = f"{http}/v2/models/imported"
        for url in (
            f"{http}/v2",
            f"{http}/v2/models",
            f"{http}/metrics",
            f"{model}/contract",
            model,
        ):
            assert fetch(url)[0] == fetch(url, Authorization="Bearer é")[0] == 401
            status, answer = fetch(url, Authorization=f"bearer {TOKEN}")
            assert (status, TOKEN in str(answer)) == (200, False)
        assert fetch(f"{model}/infer", inference([[1, 2, 3]]))[0] == 401
        assert fetch(f"{http}/v2/health/ready")[0] == 200  # a load balancer has no token
        monkeypatch.setenv("TD3_TOKEN", TOKEN)
        assert Client(tcp, PATIENCE).step([1, 2, 3]).tolist() == [2, 4, 6]
        server.terminate()
        assert TOKEN not in "".join(server.communicate())


def test_a_changed_token_is_a_fault_that_says_so(doubler):
    with Server(doubler, TCP, token=TOKEN) as first:
        client = Client(first.urls[0], PATIENCE, token=TOKEN)
    with Server(doubler, *first.urls, token="other"), pytest.raises(StepError, match="token"):
        client.step([1, 2, 3])


def test_a_token_file_is_read_as_editors_save_it(tmp_path):
    path = tmp_path / "token"
    for text in (TOKEN, f"\ufeff{TOKEN}\r\n", f" {TOKEN} \n\n"):
        path.write_text(text, newline="")
        assert read_token(path) == TOKEN
    for data in (b"", b"\n", f"{TOKEN}\nmore".encode(), TOKEN.encode("utf-16"), b"x" * 5000):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="one word") as refusal:
            read_token(path)
        assert TOKEN not in str(refusal.value)


@pytest.fixture
def certificates(tmp_path):
    authority, files = trustme.CA(), [tmp_path / name for name in ("ca", "certificate", "key")]
    issued = authority.issue_cert("127.0.0.1")
    blobs = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
    for blob, path in zip(blobs, files, strict=True):
        blob.write_to_path(path)
    return files


def test_https(summers, certificates):
    ca, certificate, key = certificates
    with Server(summers[1], HTTPS, certificate=certificate, key=key) as first:
        (url,) = first.urls
        client = Client(url, PATIENCE, ca_file=ca)
        assert client.step([1, 2, 3]).tolist() == [1, 2, 3]
        with pytest.raises(PolicyError, match="ca_file"):
            Client(url)
    with Process([summers[1]], [url], "--certificate", certificate, "--key", key):
        assert client.step([1, 2, 3]).tolist() == [2, 4, 6]
        curl = ["curl", "--noproxy", "*", "-sS", "--cacert", ca, f"{url}/v2/health/live"]
        assert output_of(*curl) == '{"live": true}'


def test_nothing_pretends_to_be_encrypted(policy_file, certificates):
    ca, certificate, key = certificates
    with pytest.raises(ValueError, match="needs --certificate"):
        Server(policy_file, HTTPS)
    with pytest.raises(ValueError, match="needs an https"):
        Server(policy_file, HTTP, certificate=certificate, key=key)
    with pytest.raises(ValueError, match="cannot use the certificate"):
        Server(policy_file, TCP, HTTPS, certificate=ca, key=key)
    with Server(policy_file, TCP) as server, pytest.raises(ValueError, match="not encrypted"):
        Client(server.urls[0], ca_file=ca)


def test_a_robot_needs_only_numpy_and_may_exit_while_it_serves(policy_file):
    program = f"""
import sys
from td3_serve import Client
from td3_serve.server import Server
client = Client(Server({str(policy_file)!r}, {TCP!r}).urls[0], 30)
client.step([1, 0, 0])
assert not {{"torch", "uvicorn", "starlette", "prometheus_client", "typer"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
