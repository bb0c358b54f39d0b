"""What the ONNX Runtime back end relies on, and what it works around."""

import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from graphs import onnx_model, saved
from onnx.helper import make_node

from td3_serve import Policy, PolicyError, Runner
from td3_serve._bench.latency import measure
from td3_serve._runtime.backends.onnx_runtime import open_session


@pytest.mark.parametrize(("output", "expected"), [("x", [1, 2]), ("c", [7, 8])])
def test_an_output_that_no_node_writes_still_arrives(tmp_path, output, expected):
    model = onnx_model([], {"x": [1, 2]}, {output: [1, 2]}, {"c": np.float32([[7, 8]])})
    runner = Runner(Policy(saved(model, tmp_path / "p.onnx"), "onnxruntime"))
    assert runner.step([1, 2]).tolist() == expected


def test_a_failed_run_does_not_change_the_provider(policy_file, monkeypatch):
    """Not even in the versions that ignore the keyword `enable_fallback`."""
    newer = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, options, providers, **_: newer(model, options, providers),
    )
    assert open_session(policy_file.read_bytes())._enable_fallback is False


def test_cuda_is_preloaded_first_and_prints_nothing_among_results(policy_file, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("no cuDNN"), raising=False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(PolicyError, match="no CUDA provider"):
        Policy(policy_file, "onnxruntime", "cuda")
    assert capsys.readouterr() == ("", "no cuDNN\n")


@pytest.mark.parametrize(("setting", "calls"), [("1", 1), ("0", 0)])
def test_telemetry_is_turned_off_after_an_earlier_import_too(
    policy_file, monkeypatch, setting, calls
):
    open_session(policy_file.read_bytes())  # ONNX Runtime has read the real variable by now
    made = []
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: made.append(1))
    open_session(policy_file.read_bytes())
    assert len(made) == calls


def test_bench_goes_on_alone_with_a_file_that_is_too_new_for_onnx_runtime(tmp_path):
    model = onnx_model([make_node("Tanh", ["x"], ["y"])], {"x": [1, 2]}, {"y": [1, 2]})
    model.ir_version = 99
    with pytest.warns(UserWarning, match="ONNX Runtime cannot load it.*IR version"):
        report = measure(Policy(saved(model, tmp_path / "p.onnx")), steps=4)
    assert (report["backend"], report["onnxruntime"], report["speedup"]) == ("native", None, None)
    assert report["td3"].keys() == {"median_us", "p99_us", "max_us"}


@pytest.mark.parametrize(
    ("printed", "provider", "words"),
    [
        ("libcublasLt.so.13", "CPU", r"cannot load 'libcublasLt.so.13'.*CUDA 13 and cuDNN"),
        ("", "CPU", r"on the CPU. It needs NVIDIA's driver, and the libraries of CUDA 13"),
        ("libcurand.so.10", "CUDA", r"wholly on GPU 0: .*assigned to the default CPU EP"),
    ],
    ids=["libraries", "driver", "graph"],
)
def test_missing_cuda_libraries_are_named_and_the_graph_is_not_blamed(
    policy_file, monkeypatch, printed, provider, words
):
    """With the words of onnxruntime-gpu 1.32."""

    def preload():
        if printed:
            print(f"Failed to load {printed}: {printed}: cannot open shared object file")

    def session(model, options, **_):
        try:
            options.get_session_config_entry("session.disable_cpu_ep_fallback")
        except RuntimeError:
            return SimpleNamespace(get_providers=lambda: [f"{provider}ExecutionProvider"])
        raise RuntimeError("graph nodes that are assigned to the default CPU EP")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload, raising=False)
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(PolicyError, match=words):
        Policy(policy_file, "onnxruntime", "cuda")


def test_a_build_that_cannot_be_imported_without_cuda_names_the_library(
    policy_file, tmp_path, monkeypatch
):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('libcudart.so.13: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    with pytest.raises(PolicyError, match=r"is installed, but cannot be loaded: libcudart.so.13"):
        Policy(policy_file, "onnxruntime", "cuda")
