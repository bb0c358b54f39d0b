"""docs/walking.md, followed as it is written."""

import re
import shlex
from pathlib import Path

import numpy as np
from programs import TD3, output_of

from td3_serve import Policy, Runner, cmake_dir

PAGE = (Path(__file__).parents[2] / "docs/walking.md").read_text()
# It lists its joints backwards, stands still, and prints what it is sent.
SDK = """
struct Robot {
  using Part = td3::Span<const float>;
  std::vector<std::string> names{NAMES};
  std::vector<float> pose{POSE}, still = std::vector<float>(12), down{0, 0, -1}, go{0.5f, 0, 0};
  int calls = 0;
  std::vector<std::string> joint_names() { return names; }
  bool is_on() { return calls++ < 150; }
  Part gyro() { return {still.data(), 3}; }
  Part gravity() { return down; }
  Part command() { return go; }
  Part positions() { return pose; }
  Part speeds() { return still; }
  void send(Part targets, Part stiffness, Part damping) {
    for (const Part& part : {targets, stiffness, damping})
      for (const float each : part) std::printf("%.9g ", each);
  }
  void report(const char*) { std::abort(); }
} robot;
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def test_from_a_vendors_folder_to_the_cpp_loop(policies, tmp_path):
    files = {"motion.pt": "deploy/unitree-gym-g1.pt", "g1.yaml": "deploy/unitree-gym-g1.yaml"}
    for name, source in (files | {"g1.xml": "robots/g1.xml"}).items():
        (tmp_path / name).symlink_to(policies.parent / source)
    for _, *words in map(shlex.split, blocks("sh")):
        short = ["--seconds", "1"] * ("--video" in words)
        output_of(TD3, *words, *short, cwd=tmp_path)
    assert (tmp_path / "walk.mp4").stat().st_size

    policy, (loop,) = Policy(tmp_path / "g1.onnx"), blocks("cpp")
    names, pose = policy.contract.action_names, np.linspace(-0.05, 0.2, 12, dtype="f")
    sdk = SDK.replace("NAMES", ", ".join(f'"{name}"' for name in names[::-1]))
    sdk = sdk.replace("POSE", ", ".join(f"{each:.9f}f" for each in pose[::-1]))
    includes, body = loop.split("\n\n", 1)
    source = f"#include <cstdio>\n#include <cstdlib>\n{includes}\n{sdk}\nint main() {{{body}}}\n"
    (tmp_path / "loop.cpp").write_text(source)
    installed = cmake_dir().parents[2]
    flags = f"-I{installed}/include", installed / "lib/libtd3.a", "-pthread"
    output_of("c++", "-std=c++17", "loop.cpp", *flags, cwd=tmp_path)
    sent = np.array(output_of("./a.out", cwd=tmp_path).split(), float).reshape(150, 3, 12)

    runner = Runner(policy, control_period=0.002, blend_time=0.2)
    observation = np.r_[0, 0, 0, 0, 0, -1, 0.5, 0, 0, pose, np.zeros(12)]
    for row in sent:
        expected = runner.step(observation), runner.extras["stiffness"], runner.extras["damping"]
        np.testing.assert_allclose(row[:, ::-1], expected, atol=1e-6)
