"""examples/nginx.conf, on a real nginx."""

import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from servers import HTTP, PATIENCE, TCP, Process, eventually, fetch

from td3_serve import Client

CONDA = Path(os.environ.get("TD3_CONDA", "/nonexistent"))
EXAMPLE = Path(__file__).parents[2] / "examples" / "nginx.conf"


def port_of(url):
    return int(url.rpartition(":")[2])


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, replicas):
    """Gives its URLs by scheme."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {8000: a.getsockname()[1], 7733: b.getsockname()[1]}
    for number, replica in enumerate(replicas):
        ports[8001 + number], ports[7734 + number] = map(port_of, replica.urls)
    text = re.sub(r":(\d{4});", lambda found: f":{ports[int(found[1])]};", EXAMPLE.read_text())
    (folder / "nginx.conf").write_text(text)
    (folder / "modules").symlink_to(CONDA / "lib/nginx/modules")
    (folder / "var/tmp/nginx").mkdir(parents=True)
    alone = "daemon off; master_process off; pid nginx.pid; error_log stderr;"
    alone += " user root;" * (os.getuid() == 0)
    command = [CONDA / "sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", alone]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: process.poll() is not None or listens(ports[7733]))
            assert process.poll() is None
            yield {
                "http": f"http://127.0.0.1:{ports[8000]}",
                "tcp": f"tcp://127.0.0.1:{ports[7733]}",
            }
        finally:
            process.kill()


def requests_served(replica, transport):
    pattern = rf'^td3_requests_total{{[^}}]*transport="{transport}"[^}}]*}} (\S+)'
    return sum(map(float, re.findall(pattern, fetch(replica.urls[0] + "/metrics")[1], re.M)))


@pytest.mark.skipif(not (CONDA / "sbin/nginx").exists(), reason="no nginx in TD3_CONDA")
@pytest.mark.parametrize("scheme", ["http", "tcp"])
def test_a_killed_replica_costs_no_step_and_no_memory(tmp_path, summers, scheme):
    flags = "--allow-host", "robot.example"
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(Process([summers[1]], [HTTP, TCP], *flags)) for _ in range(2)
        ]
        url = stack.enter_context(nginx(tmp_path, replicas))[scheme]
        clients = [stack.enter_context(Client(url, timeout=PATIENCE)) for _ in range(4)]
        if scheme == "http":
            assert fetch(f"{url}/v2", Origin=url)[0] == 200
            assert fetch(f"{url}/v2", Host="robot.example")[0] == 200
            assert fetch(f"{url}/v2", Host="elsewhere.example")[0] == 403
        size = len(clients[0].contract.observation_names)
        for total in range(1, 101):
            if total == 50:
                assert all(requests_served(replica, scheme) for replica in replicas)
                replicas[0].kill()
            for client in clients:
                assert client.step([1] * size)[0] == total
