"""The C and C++ library, found and built as a controller's project would."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from programs import output_of, td3

from td3_serve import Runner, read_recording
from td3_train import export, train

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "cpp" / "examples"
CHECK = r"""
#include <math.h>
#include <string.h>
#include <td3/td3.h>
int main(int count, char** arguments) {
  td3_runner* runner = td3_runner_create(td3_policy_load(arguments[count - 1]), NULL);
  const unsigned not_a_number = 0x7FC00000;
  float observation[3] = {1, 0, 0}, action;
  if (td3_runner_step(runner, observation, 3, &action, 1, 0).fault) return 1;
  memcpy(observation, &not_a_number, sizeof(float));
  return td3_runner_step(runner, observation, 3, &action, 1, 0).fault != 1;
}
"""
CONTROLLER = """
#include <td3/runner.hpp>
int main(int, char** arguments) {
  td3::Runner runner(td3::Policy::load(arguments[1]));
  std::vector<double> observation = {1, 0, 0}, action(1);
  return !runner.step(observation, action).ok() || runner.action_names().at(0) != "torque";
}
"""
OLD_STRINGS = "-D_GLIBCXX_USE_CXX11_ABI=0"


def build(source, folder, *options):
    output_of("cmake", "-S", source, "-B", folder, "-G", "Ninja", *options)
    output_of("cmake", "--build", folder)
    return folder


def project(folder, lines, languages="C CXX"):
    (folder / "check.c").write_text(CHECK)
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.18)\nproject(controller {languages})\n{lines}\n"
        "add_executable(check check.c)\ntarget_link_libraries(check PRIVATE td3::td3)\n"
    )
    return folder


@pytest.fixture(scope="module")
def cmake_dir():
    return Path(td3("--cmake-dir").stdout.strip())


def balances(policy):
    """Unpaced, so that training can stop once the examples have a policy that works."""
    runner, angle, speed = Runner(policy, control_period=0.001, max_change=0.5), 3.0, 0.0
    for _ in range(6000):
        (torque,) = runner.step([math.cos(angle), math.sin(angle), speed]).tolist()
        speed += (15 * math.sin(angle) + 3 * torque) * 0.001
        angle += speed * 0.001
    return math.cos(angle) > 0.95 and abs(speed) < 0.1


def test_the_three_examples_balance_the_pendulum(tmp_path, cmake_dir):
    policy = tmp_path / "policy.onnx"

    def go_on(progress):
        return progress.evaluation is None or not balances(export(progress.agent, policy))

    small = {"actor_hidden": [64, 64], "critic_hidden": [64, 64], "gamma": 0.98, "eval_every": 2000}
    train(
        "Pendulum-v1",
        "compact",
        steps=60_000,
        out=tmp_path / "run",
        callback=go_on,
        device="cpu",
        **small,
    )
    flags = [
        f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -pedantic -Werror" for language in ("C", "CXX")
    ]
    built = build(
        EXAMPLES, tmp_path / "build", f"-Dtd3_DIR={cmake_dir}", "-DCMAKE_C_STANDARD=99", *flags
    )
    commands = [
        [built / "pendulum_cpp", policy, tmp_path / "run.td3rec"],
        [built / "pendulum_c", policy],
        [sys.executable, ROOT / "examples" / "pendulum_controller.py", policy],
    ]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    angles = [float(each.communicate(timeout=120)[0].split()[0]) for each in running]
    assert angles[0] == angles[1] == angles[2] < 0.4
    recording = read_recording(tmp_path / "run.td3rec")
    assert (len(recording), recording["evaluated"].sum()) == (6000, 120)


def test_a_project_in_plain_c_finds_the_package(tmp_path, cmake_dir, policy_file):
    source = project(tmp_path, "find_package(td3 0.1 REQUIRED)", "C")
    output_of(build(source, tmp_path / "build", f"-Dtd3_DIR={cmake_dir}") / "check", policy_file)


def by_pkg_config(library, folder, policy):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    flags = output_of(
        "pkg-config",
        "--cflags",
        "--libs",
        "td3",
        env=os.environ | {"PKG_CONFIG_PATH": str(library / "pkgconfig")},
    )
    (folder / "check.c").write_text(CHECK)
    output_of("cc", "check.c", *flags.split(), f"-Wl,-rpath,{library}", cwd=folder)
    output_of(folder / "a.out", policy)


def test_pkg_config_finds_the_static_library(tmp_path, cmake_dir, policy_file):
    by_pkg_config(cmake_dir.parents[1], tmp_path, policy_file)


def failure_of(folder, *flags):
    """What the compiler or the linker says of a C++ controller."""
    (folder / "controller.cpp").write_text(CONTROLLER)
    command = ["c++", "-std=c++17", "controller.cpp", *map(str, flags)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("flag", ["-D_GLIBCXX_DEBUG", "-D_GLIBCXX_USE_CXX11_ABI=0"])
def test_a_flag_that_changes_the_abi_stops_the_build_with_the_way_out(
    tmp_path, cmake_dir, policy_file, flag
):
    include, library = cmake_dir.parents[2] / "include", cmake_dir.parents[1] / "libtd3.a"
    name = flag[1:].partition("=")[0]
    said = failure_of(tmp_path, flag, f"-I{include}", "-E", "-o", os.devnull)
    assert re.search(f"differ in -{name}.*from source.*td3.h", said)

    # The source's own headers do not know how the library was built, but the linker does.
    flags = [flag, f"-I{ROOT}/cpp/include", library, "-ffunction-sections", "-Wl,--gc-sections"]
    assert re.search(f"rebuild_td3_with_{name}.*C_interface", failure_of(tmp_path, *flags))

    (tmp_path / "check.cpp").write_text(CHECK)
    output_of("c++", flag, f"-I{include}", "check.cpp", library, "-pthread", cwd=tmp_path)
    output_of(tmp_path / "a.out", policy_file)


def test_fetched_shared_and_under_the_callers_flags(tmp_path, policy_file):
    """FetchContent ends in add_subdirectory, so one build covers both."""
    fetch = (
        f"include(FetchContent)\nFetchContent_Declare(td3 SOURCE_DIR {ROOT} SOURCE_SUBDIR cpp)\n"
    )
    source = project(tmp_path, f"{fetch}FetchContent_MakeAvailable(td3)")
    options = [
        "-DBUILD_SHARED_LIBS=ON",
        "-DTD3_INSTALL=ON",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_INSTALL_LIBDIR=lib",
    ]
    options += [
        f"-DCMAKE_{language}_FLAGS=-Ofast -ffast-math -ffinite-math-only {OLD_STRINGS}"
        for language in ("C", "CXX")
    ]
    output_of(build(source, tmp_path / "build", *options) / "check", policy_file)

    output_of(
        "cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "installed", "--strip"
    )
    library = tmp_path / "installed" / "lib"
    print(f"Stripped: {(size := (library / 'libtd3.so').stat().st_size)} bytes")
    assert size < 1_000_000
    # Loading it must leave the process's floating-point mode alone.
    load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); assert float('1e-310') / 2 > 0"
    output_of(sys.executable, "-c", load, library / "libtd3.so")

    # This install wants the old string ABI, as it was built with it.
    include = f"-I{tmp_path}/installed/include"
    assert "differ in -D_GLIBCXX_USE_CXX11_ABI" in failure_of(tmp_path, include, "-fsyntax-only")
    link = [library / "libtd3.so", f"-Wl,-rpath,{library}"]
    output_of("c++", "-std=c++17", OLD_STRINGS, include, "controller.cpp", *link, cwd=tmp_path)
    output_of(tmp_path / "a.out", policy_file)
    by_pkg_config(library, tmp_path, policy_file)
