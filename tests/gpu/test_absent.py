"""Asking for a GPU that is not there never gives a run on the CPU."""

import os
import sys
from types import SimpleNamespace

import onnxruntime
import pytest
from programs import output_of, td3

from td3_serve import Policy, PolicyError
from td3_serve._bench.crossover import first_lasting_lead
from td3_train import export

HIDDEN = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""}


@pytest.mark.parametrize(
    "command",
    [
        "bench policy.onnx",
        "bench policy.onnx --backend onnxruntime",
        "bench policy.pt",
        "serve policy.onnx --listen tcp://127.0.0.1:0",
        "eval policy.onnx",
        "eval run",
    ],
)
def test_each_command_says_so(run, tmp_path, command):
    for name in ("policy.onnx", "policy.pt"):
        export(run, tmp_path / name)
    (tmp_path / "run").symlink_to(run.path)
    result = td3(*command.split(), "--device", "cuda", env=HIDDEN, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "cuda:0" in result.stderr
    assert "GPU" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_cpu_needs_no_driver(policy_file):
    script = (
        "import sys, td3_serve; td3_serve.Runner(sys.argv[1]).step([1, 0, 0]);"
        "print('libcuda' in open('/proc/self/maps').read(), 'torch' in sys.modules)"
    )
    assert output_of(sys.executable, "-c", script, policy_file, env=HIDDEN) == "False False\n"


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:1.0", "auto", 0, None])
def test_a_device_has_one_of_three_forms(policy_file, name):
    with pytest.raises(PolicyError, match="choose 'cpu', 'cuda' or 'cuda:N'"):
        Policy(policy_file, device=name)


def test_onnx_runtimes_quiet_fallback_is_an_error(policy_file, monkeypatch):
    """As onnxruntime-gpu behaves without CUDA's libraries: it lists the provider, and drops it."""
    asked = []

    def fall_back(model, options, providers, **_):
        asked.extend(
            [*providers, options.get_session_config_entry("session.disable_cpu_ep_fallback")]
        )
        return SimpleNamespace(get_providers=lambda: ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(onnxruntime, "InferenceSession", fall_back)
    with pytest.raises(PolicyError, match="could not use GPU 1, and would run on the CPU"):
        Policy(policy_file, "onnxruntime", "cuda:1")
    assert asked == [("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"}), "1"]


@pytest.mark.parametrize(
    ("gpu_times", "expected"), [([9, 9, 1, 1], 4), ([1, 9, 9, 1], 8), ([1, 1, 1, 9], None)]
)
def test_the_gpu_wins_from_where_it_stays_ahead(gpu_times, expected):
    batches = [{"rows": 1 << i, "cpu_us": 5, "gpu_us": time} for i, time in enumerate(gpu_times)]
    assert first_lasting_lead(batches) == expected
