"""`td3 export -o policy.h`, compiled and run."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from every_step import every_function
from graphs import episode, imported, nodes_of, normal, onnx_model, saved, upright
from headers import STRICT, Compiled
from programs import output_of, td3
from real_policies import import_real

from td3_serve import Fault, Policy, Runner, _core
from td3_serve._shared.errors import UsageError
from td3_train import export, train


@pytest.mark.filterwarnings("ignore:.*mjlab")
@pytest.mark.parametrize(
    "name",
    [
        "berkeley-lite-video",
        "holosoma-g1-fastsac",
        "kscale-gpr-walking",
        "mlagents-motorcycle-conv",
        "sru-b2w-lstm",
        "unitree-lab-g1",
    ],
)
def test_real_policies_pass_their_self_test_and_agree_with_the_runner(policies, tmp_path, name):
    policy = Policy(import_real(policies / f"{name}.onnx", tmp_path / "p.onnx"))
    compiled, rows = Compiled(policy, tmp_path), normal(10, policy.contract.observation_size) / 4
    upright(policy.contract, rows)
    assert compiled.library.self_test() == 0
    error = np.abs([compiled.step(row) for row in rows] - episode(policy, rows))
    assert (error <= policy.contract.tolerance).all()


def test_every_function_and_every_kind_of_step_is_the_runners(tmp_path):
    policy = imported(saved(every_function(), tmp_path / "m.onnx"))
    kinds = {step["kind"] for step in _core.PolicyFile(policy.path.read_bytes()).plan()["steps"]}
    assert kinds == {"map", "copy", "product", "reduce", "normalize", "lookup"}
    compiled, rows = Compiled(policy, tmp_path), normal(20, 9)
    np.testing.assert_allclose(
        [compiled.step(row) for row in rows], policy(rows), rtol=2e-5, atol=2e-6
    )


@pytest.mark.parametrize("flags", [(), ("-O2", "-ffast-math")])
def test_it_holds_and_latches_as_the_runner_does(tmp_path, memory_file, flags, capsys):
    policy, random = Policy(memory_file), np.random.default_rng(0)
    compiled, runner = Compiled(policy, tmp_path, *flags), Runner(policy, "hold")
    for row in normal(400, 2):
        if random.random() < 0.5:
            row[random.integers(2)] = random.choice([np.nan, np.inf, -np.inf])
        if random.random() < 0.05:
            compiled.library.reset()
            runner.reset()
        np.testing.assert_allclose(compiled.step(row), runner.step(row), atol=1e-4)
        assert compiled.fault == runner.status.fault
    assert runner.counters.latches > 2
    assert f"RAM: {compiled.library.runner_size():,} bytes" in capsys.readouterr().err


@pytest.mark.parametrize("compiler", [name for name in ("cc", "clang") if shutil.which(name)])
def test_fast_math_does_not_lose_a_nan_from_inside_the_network(tmp_path, compiler):
    nodes = nodes_of("q = Div x x", "r = Relu q", "y = Min r one")
    model = onnx_model(nodes, {"x": [1, 1]}, {"y": None}, {"one": np.float32(1)})
    policy = imported(saved(model, tmp_path / "m.onnx"))
    compiled = Compiled(policy, tmp_path, "-Ofast", compiler=compiler)
    assert (compiled.step([0]).tolist(), compiled.fault) == ([0], 2)


def test_a_wrong_size_is_a_fault_as_in_the_runner(tmp_path, memory_file):
    compiled = Compiled(Policy(memory_file), tmp_path)
    held, observation = compiled.step([1, 2]), np.ones(3, np.float32)

    def step(observations, actions):
        action = np.full(4, 99, np.float32)
        fault = compiled.library.step_sized(
            observation.ctypes, observations, action.ctypes, actions
        )
        return fault, action[:3].tolist()

    assert step(1, 3) == step(3, 3) == (Fault.wrong_size, held.tolist())
    assert step(2, 4) == (Fault.wrong_size, [99, 99, 99])
    assert step(0, 3) == step(2, 3) == (Fault.wrong_size, [0, 0, 10])  # latched


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-xc++", "-std=c++11")])
def test_an_array_of_the_wrong_size_stops_the_build(tmp_path, memory_file, compiler):
    export(memory_file, tmp_path / "policy.h")
    (tmp_path / "main.c").write_text("""
        #include "policy.h"
        static policy_runner runner;
        int main(void) {
          const float observation[N] = {0}, *pointer = observation;
          float action[M];
        #ifndef __cplusplus
          policy_step(&runner, (float[]){1, 2}, &action[0]);
        #endif
          return policy_step(&runner, observation, action) + policy_step(&runner, pointer, action);
        }""")
    for n, m in [(2, 3), (1, 3), (3, 3), (2, 2)]:
        command = [*compiler, *STRICT, f"-DN={n}", f"-DM={m}", "-fsyntax-only", "main.c"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        is_named = "not have the size that the policy needs" in done.stderr.replace("_", " ")
        assert is_named == bool(done.returncode) == ((n, m) != (2, 3)), done.stderr


def test_the_self_test_notices_a_changed_weight(tmp_path, policy_file):
    def edit(text):
        return re.sub(r"(policy_table\d+\[1\][^{]*\{\s*)[^,]*", r"\g<1>0.9f", text)

    assert Compiled(Policy(policy_file), tmp_path, edit=edit).library.self_test() == 1


def test_two_policies_fit_in_one_program_and_names_stay_text(tmp_path, policy_file):
    name = '"}; */ \\ ??/ %s @ $x é\n#error'
    model = onnx_model(nodes_of("y = Neg x"), {"x": [1, 1]}, {"y": None})
    spec = f"action.names = ['''{name}''']\naction.extras.'k p' = 7"
    export(imported(saved(model, tmp_path / "m.onnx"), spec=spec).path, tmp_path / "2 left-arm.h")
    done = td3("export", policy_file, "-o", tmp_path / "b.h", "--prefix", "swing")
    assert "Flash:" in done.stderr
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "2 left-arm.h"
        #include "b.h"
        #include "b.h"
        int main() {
          std::printf("%s|%s|%s", _2_left_arm_action_names[0], _2_left_arm_extra_names[0],
                      swing_observation_names[2]);
          return _2_left_arm_self_test() + swing_self_test() + (_2_left_arm_extras[0] != 7);
        }""")
    output_of("c++", "-std=c++17", *STRICT, "main.cpp", cwd=tmp_path)
    assert output_of(tmp_path / "a.out") == f"{name}|k p|speed"
    with pytest.raises(UsageError, match="C name"):
        export(policy_file, tmp_path / "c.h", prefix="a-b")


@pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="needs gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm",
)
def test_the_tiny_preset_passes_on_a_cortex_m4_in_8_kb(tmp_path):
    trained = train(
        "Pendulum-v1", "tiny", steps=1000, out=tmp_path / "run", device="cpu", eval_episodes=1
    )
    export(trained, tmp_path / "policy.h")
    board = Path(__file__).parents[2] / "examples" / "cortex_m4"
    assert output_of(board / "run", cwd=tmp_path) == "The self-test passed\n"
    firmware = tmp_path / "firmware.elf"
    text, data, zeroed = map(int, output_of("arm-none-eabi-size", firmware).split()[6:9])
    print(f"Flash: {text + data} bytes. RAM: {data + zeroed} bytes")
    assert text + data < 8000
    assert "malloc" not in output_of("arm-none-eabi-nm", firmware)
