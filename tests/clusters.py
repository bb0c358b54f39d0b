"""Commands that run in the background, and a Ray of two nodes. As a program, it is that Ray."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

from programs import TD3

# A time limit that only a hang exceeds, however busy the machine is.
PATIENCE = 600


@contextmanager
def started(*arguments, log, **options):
    """Its standard error goes to the file `log`."""
    with open(log, "w") as errors:
        command = [TD3, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen(command, **pipes | options) as process:

            def until(condition):
                end = time.monotonic() + PATIENCE
                while not condition():
                    assert process.poll() is None, log.read_text()
                    assert time.monotonic() < end, log.read_text()
                    time.sleep(0.1)

            process.until = until
            try:
                yield process
            finally:
                process.terminate()


@contextmanager
def two_nodes(folder):
    """Gives the head's address, the environment to join it with, and a way to kill the other."""
    # With the first, Ray takes 127.0.0.1 as it is.
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    environment.pop("PYTHONPATH", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, folder]
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as own,
        subprocess.Popen(command, env=environment | {"RAY_TMPDIR": own}, **pipes) as process,
    ):

        def kill():
            print("kill", file=process.stdin, flush=True)
            assert process.stdout.readline() == "killed\n"

        yield process.stdout.readline().strip(), environment, kill


def main(folder):
    import psutil
    from ray.cluster_utils import Cluster

    from td3_train._cluster.session import keeping_to_this_machine

    with keeping_to_this_machine():
        cluster, nodes = Cluster(), []
        for name in ("head", "other"):
            os.makedirs(place := os.path.join(folder, name))
            os.chdir(place)
            nodes.append(cluster.add_node(num_cpus=1))
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            # As by a power cut: nothing on the node gets to save or to say goodbye.
            raylet = psutil.Process(nodes[1].all_processes["raylet"][0].process.pid)
            for each in [raylet, *raylet.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            print("killed", flush=True)
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
