"""Each example in the README and the manual.

It gets free ports, few steps, the CPU for a GPU, and the names that its page has introduced.
"""

import os
import pickle
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import typer
from agents import SMALL
from graphs import imported, nodes_of, normal, onnx_model, saved
from programs import output_of
from robots import DEPLOY, ROBOTS
from servers import HTTP, Process

from td3_serve import Client, Policy, Runner, cmake_dir
from td3_serve._cli.main import main
from td3_serve.server import Server
from td3_train import export, train
from td3_train._cli import app
from td3_train._sweeps.variants import read_search

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Words that mark an example which cannot run here.
NOT_RUN = [
    "scripts/test",  # it runs this, and test_install.py the demo
    "pip install",  # test_install.py does as they say
    "ray start",  # it needs several machines; tests/cluster has two nodes on one
    "robot.is_on()",  # it needs a robot's SDK; tests/journeys/test_walking.py gives it one
    "gymnasium_robotics",  # it needs an older MuJoCo; `scripts/bench reuse fetch` has one
    "/quadruped",  # tests/journeys/test_quadruped.py does as they say
]
EXAMPLES = [
    pytest.param(language, text, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(
        re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S), 1
    )
    if not any(words in text for words in NOT_RUN)
    and (page.stem, language) != ("tutorial", "sh")  # test_quadruped.py runs them in one folder
]
LEG = """
action = {names = ["hip", "knee"], extras.stiffness = [100, 150]}
observation = [{name = "joint_pos", names = "action"}, {name = "gyro", size = 1}]
"""


def network(inputs, outputs):
    weights = {"w": normal(inputs, outputs)}
    model = onnx_model(nodes_of("y = MatMul x w"), {"x": [1, inputs]}, {"y": None}, weights)
    return saved(model, Path.cwd() / "network.onnx")


@pytest.fixture
def folder(tmp_path, monkeypatch, policy_file):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("policy", "walk", "stand"):
        shutil.copy(policy_file, f"{name}.onnx")
    layers = torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
    torch.save(torch.nn.Sequential(*layers).state_dict(), "actor.pth")
    Path("examples").symlink_to(ROOT / "examples")
    np.savetxt("robot.csv", normal(30, 3), delimiter=",")
    rows = normal(51, 3).clip(-1, 1)
    log = {"obs": rows[:-1], "action": rows[1:, :1], "reward": rows[1:, 0], "next_obs": rows[1:]}
    np.savez("monday.npz", terminated=np.zeros(50, bool), **log)
    Path("arm.py").write_text("import gymnasium\nmake_env = lambda: gymnasium.make('Pendulum-v1')")
    statistics = SimpleNamespace(mean=np.zeros(3), var=np.ones(3))
    wrapper = SimpleNamespace(obs_rms=statistics, norm_obs=True, epsilon=1e-8, clip_obs=10.0)
    Path("vecnormalize.pkl").write_bytes(pickle.dumps(wrapper))
    return tmp_path


def add_the_g1():
    """Its vendor's files, and the policy that they make."""
    files = {"motion.pt": DEPLOY / "unitree-gym-g1.pt", "g1.yaml": DEPLOY / "unitree-gym-g1.yaml"}
    for name, source in (files | {"g1.xml": ROBOTS / "g1.xml"}).items():
        if not source.exists():
            pytest.skip(f"there is no {source}: set TD3_TEST_POLICIES")
        shutil.copy(source, name)
    imported(Path("motion.pt"), Path("g1.onnx"), spec=Path("g1.yaml"), robot=Path("g1.xml"))


def serving():
    return Server(["policy.onnx", "walk.onnx"], f"unix://@td3-docs-{os.getpid()}", HTTP)


def is_synopsis(text):
    return bool(re.search(r" \[-|RUN\|POLICY", text))


def check_synopsis(text):
    for name, options in re.findall(r"^td3 (\w+)(.*(?:\n .*)*)", text, re.M):
        own = options.partition("--ros-args")[0]  # what follows is for ROS
        flags = {
            flag
            for each in typer.main.get_command(app).commands[name].params
            for flag in each.opts + each.secondary_opts
        }
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", own)) <= flags


def run_td3(words):
    if words[1] == "serve":
        urls = [
            re.sub(r":\d+$", ":0", word).replace("/tmp/", "") for word in words if "://" in word
        ]
        files = [word for word in words if word.endswith(".onnx")]
        rest = [w for w in words[2:] if w not in (*files, "--listen") and "://" not in w]
        with Process(files, urls or ["tcp://127.0.0.1:0"], *rest) as server:
            name = Path(files[0]).stem
            Client(server.urls[0], timeout=30, policy=name).step([1, 0, 0])
        return
    short = ["--steps", "60", "--set", "eval_episodes=1", "--set", "learning_starts=40"]
    more = {"train": short, "sweep": [*short, "--seeds", "1"], "bench": ["--steps", "100"]}
    more["sim"] = ["--seconds", "0.4"]
    arguments = mock.patch.object(sys, "argv", words + more.get(words[1], []))
    with arguments, pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 0


def run_shell(text):
    if "g1.xml" in text:
        add_the_g1()
    if "g1.onnx robot.td3rec" in text:
        run_td3(["td3", "sim", "g1.onnx", "g1.xml", "--record", "robot.td3rec"])
    for line in text.replace("\\\n", "").splitlines():
        if not (words := shlex.split(line, comments=True)):
            continue
        if words[0] == "td3":
            run_td3(words)
        elif words[0].startswith("examples/"):
            if not shutil.which("qemu-system-arm"):
                pytest.skip("needs gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm")
            output_of(ROOT / words[0])
        elif words[0] == "curl":
            with serving() as server:
                words = [word.replace("localhost:8000", server.urls[1]) for word in words]
                assert "actions" in output_of(*words, "--fail", "--noproxy", "*")
        else:
            pytest.fail(f"no way to run {words[0]} is known")


def run_python(text):
    rows = normal(4, 3)
    imported(network(3, 2), Path("leg.onnx"), spec=LEG)
    with serving() as server, Client(server.urls[0], timeout=30, policy="walk") as client:
        given = {"Policy": Policy, "Runner": Runner, "client": client, "obs": rows[0]}
        given |= {"log_the_last_cycle": lambda: None, "numpy_batch": rows}
        given |= {"tensor": torch.from_numpy(rows)}
        exec(text.replace("unix:///tmp/td3.sock", server.urls[0]), given)


def run_compiled(language, text):
    includes = "".join(re.findall(r"^#include.*\n", text, re.M))
    body = re.sub(r"^(#include.*|\.\.\.)$", "", text, flags=re.M)
    if "joint_pos" in text:
        imported(network(3, 2), Path.cwd() / "policy.onnx", spec=LEG)
    if 'load("walk.onnx")' in text:
        shutil.copy(ROOT / "examples/quadruped/policy.onnx", "walk.onnx")
    if "policy.h" in text:
        export("policy.onnx", "policy.h")
    if language == "c":
        top = "#include <stdio.h>\n#include <stdlib.h>\n#include <td3/td3.h>\n#define halt abort\n"
        given = """float obs[3] = {1, 0, 0}, *observation = obs, action[1];
            size_t obs_size = 3, action_size = 1;"""
    else:
        top = "#include <array>\n#include <vector>\n#include <td3/runner.hpp>\n"
        given = """auto policy = td3::Policy::load("policy.onnx"); td3::RunnerOptions options;
            size_t rows = 0; float *observations = nullptr, *actions = nullptr;
            struct CUstream_st* stream = nullptr;"""
    result = "!!status.fault" if "td3_status" in text else "!status.ok()" if "Status" in text else 0
    source = Path(f"example.{language}")
    source.write_text(f"{top}{includes}int main() {{\n{given}\n{{{body}return {result};}}}}\n")
    installed = cmake_dir().parents[2]
    command = ["cc" if language == "c" else "c++", source, f"-I{installed}/include"]
    command += ["-std=c99" if language == "c" else "-std=c++17"]
    if "cuda" in text:
        output_of(*command, "-fsyntax-only")
    else:
        output_of(*command, installed / "lib/libtd3.a", "-lstdc++", "-lm", "-pthread")
        assert output_of("./a.out") == ""


def run_cmake(text):
    project = """\
        cmake_minimum_required(VERSION 3.18)
        project(robot CXX)
        add_executable(controller main.cpp)
    """
    Path("CMakeLists.txt").write_text(textwrap.dedent(project) + text)
    Path("main.cpp").write_text(
        '#include <td3/runner.hpp>\nint main() { td3::Policy::load("policy.onnx"); }'
    )
    output_of("cmake", "-S", ".", "-B", "build", "-G", "Ninja", f"-Dtd3_DIR={cmake_dir()}")
    output_of("cmake", "--build", "build")
    output_of("build/controller")


def use_toml(text):
    (file := Path("example.toml")).write_text(text)
    if "[space]" in text:
        assert len(read_search(file)) == 20
    elif "[normalizer]" in text:
        np.savez("normalizer.npz", mean=np.zeros(3), var=np.ones(3))
        imported(network(3, 2), spec=text)
    elif "encoder.onnx" in text:
        network(60, 2).rename("encoder.onnx")
        assert imported(network(10, 2), spec=text).contract.observation_size == 7
    elif "max_tilt" in text:
        assert imported(network(5, 2), spec=text).contract.is_legged
    elif "[action]" in text:
        assert imported(network(13, 2), spec=text).contract.observation_size == 3
    elif "[observation_noise]" in text:
        run = train("examples/quadruped/env.py:Quadrupeds", config=file, steps=64, eval_episodes=0)
        assert run.agent.config.action_delay == (0, 1)
    else:
        run = train("Pendulum-v1", config=file, steps=60, out="run", device=SMALL["device"])
        assert run.agent.config.env_kwargs == {"g": 9.0}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("language", "text"), EXAMPLES)
def test_an_example_runs(folder, language, text):
    if language in ("c", "cpp"):
        run_compiled(language, text)
    elif language == "sh" and is_synopsis(text):
        check_synopsis(text)
    else:
        run = {"sh": run_shell, "python": run_python, "cmake": run_cmake, "toml": use_toml}
        run[language](re.sub(r"cuda(:\d)?", "cpu", text))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_command_shows_an_example_of_itself():
    for name, command in typer.main.get_command(app).commands.items():
        (example,) = re.findall(rf"Example: (td3 {name}\b.*)", command.help)
        check_synopsis(example)
