import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import imported, nodes_of, onnx_model, saved
from servers import PATIENCE, TCP, eventually

from td3_serve import Client, Policy, PolicyError
from td3_serve.server import Server


def test_no_request_is_lost_and_no_memory_crosses_over(served_file, summers, doubler, urls):
    files = {Policy(path).contract.checksum: path for path in (summers[2], doubler, summers[1])}
    done, seen = threading.Event(), {}

    def drive(url):
        total = swaps = 0
        with Client(url, PATIENCE) as client:  # any fault raises
            while not done.is_set():
                action = client.step([1, 0, 0])[0]
                path = files[client.contract.checksum]
                if client.counters.swaps != swaps or path == doubler:
                    total, swaps = 0, client.counters.swaps
                total += 1 if path == summers[1] else 2
                assert action == total
                seen[url] = path

    with Server(served_file, *urls.values()) as server, ThreadPoolExecutor(3) as pool:
        drivers = [pool.submit(drive, url) for url in server.urls]
        try:
            for path in [*files.values()] * 4:
                served_file.write_bytes(path.read_bytes())
                server.reload()
                eventually(
                    lambda path=path: (
                        [*seen.values()] == [path] * 3 or any(driver.done() for driver in drivers)
                    )
                )
        finally:
            done.set()
        for driver in drivers:
            driver.result()


def test_a_file_cut_short_anywhere_leaves_the_old_policy(served_file, summers, caplog):
    whole = summers[2].read_bytes()
    with Server(served_file, TCP) as server, Client(server.urls[0], PATIENCE) as client:
        for length in range(len(whole)):
            served_file.write_bytes(whole[:length])
            with pytest.raises(PolicyError):
                server.reload()
        served_file.unlink()
        with pytest.raises(PolicyError, match=r"walk\.onnx"):
            server.reload()
        assert client.step([1, 1, 1]).tolist() == [1, 1, 1]
    assert len(caplog.records) == len(whole) + 1


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ('period = 0.02\naction.names = ["b", "a"]', "action_names"),
        ('period = 0.01\naction.names = ["a", "b"]', "period"),
        ('period = 0.02\naction.names = ["a", "b"]', "lacks the extras 'kp'"),
        (None, "no contract"),
    ],
)
def test_a_policy_that_would_confuse_a_client_is_not_swapped_in(tmp_path, spec, words):
    source = saved(onnx_model(nodes_of("y = Neg x"), {"x": [1, 2]}, {"y": None}), tmp_path / "s")
    first = imported(
        source, spec='period = 0.02\naction = {names = ["a", "b"], extras.kp = [1, 2]}'
    )
    with Server(first, TCP) as server:
        imported(source, spec=spec) if spec else source.replace(first.path)
        with pytest.raises(PolicyError, match=words):
            server.reload()
        assert server.policies == {"imported": first}


def test_a_reload_keeps_the_back_end_and_the_place(served_file, summers, monkeypatch):
    monkeypatch.chdir(served_file.parent)
    with Server(Policy(served_file.name, "onnxruntime"), TCP) as server:
        monkeypatch.chdir("/")
        served_file.write_bytes(summers[2].read_bytes())
        server.reload()
        assert server.policies["walk"].backend == "onnxruntime"
        assert Client(server.urls[0], PATIENCE).step([1, 1, 1]).tolist() == [2, 2, 2]


def test_watching_follows_writes_and_links(served_file, summers, caplog):
    def serves(path):
        return server.policies["walk"].contract.checksum == Policy(path).contract.checksum

    whole = summers[2].read_bytes()
    with Server(served_file, TCP, watch=True) as server:
        with served_file.open("wb", buffering=0) as file:
            file.write(whole[:300])
            eventually(lambda: "walk was not reloaded" in caplog.text)
            assert serves(summers[1])
            file.write(whole[300:])
        eventually(lambda: serves(summers[2]))
        served_file.unlink()
        served_file.symlink_to(summers[1])
        eventually(lambda: serves(summers[1]))


def test_watching_does_not_swap_in_a_file_without_a_checksum(tmp_path, caplog):
    def bare(gain):
        weights = {"w": np.full((40, 40), gain, np.float32)}
        model = onnx_model(nodes_of("y = MatMul x w"), {"x": [1, 40]}, {"y": None}, weights)
        return model.SerializeToString()

    path, whole = tmp_path / "walk.onnx", bare(2)
    path.write_bytes(bare(1))
    with Server(path, TCP, watch=True) as server, Client(server.urls[0], PATIENCE) as client:
        eventually(lambda: "walk will not follow its file" in caplog.text)
        path.write_bytes(whole[:2000] + bytes(2000) + whole[4000:])  # a copy under way
        eventually(lambda: "walk was not reloaded: it has no checksum" in caplog.text)
        assert client.step(np.ones(40)).tolist() == [40] * 40
        path.write_bytes(whole)
        server.reload()  # as SIGHUP does, by which the user says that it is whole
        assert client.step(np.ones(40)).tolist() == [80] * 40
        (tmp_path / "source.onnx").write_bytes(bare(3))
        sealed = imported(tmp_path / "source.onnx")
        sealed.path.replace(path)
        eventually(lambda: server.policies["walk"].contract.sealed)
        assert client.step(np.ones(40)).tolist() == [120] * 40
