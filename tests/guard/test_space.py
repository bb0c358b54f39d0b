"""Ordinary steps do not warn, and a reading outside the env's Box is told apart, everywhere."""

import json
import warnings
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
from agents import SMALL
from gymnasium.spaces import Box
from plant_envs import Tank
from programs import output_of

from td3_serve import Fault, Policy, Runner, StepWarning, read_recording
from td3_train import Agent, export

UNUSUAL = StepWarning.observation_out_of_range
IMPOSSIBLE = UNUSUAL | StepWarning.observation_outside_space
# Each with its warnings. The Box ends at 280 and 400 K, and the set-point's at 300 and 360.
READINGS = [
    ([325, 330, 1e5], 0),
    ([325, 300, 1e5], 0),
    ([325, 360, 1e5], 0),
    ([400, 330, 1e5], UNUSUAL),
    ([325, 330, 11e4], UNUSUAL),
    ([-999, 330, 1e5], IMPOSSIBLE),
    ([400, 360.001, 1e5], IMPOSSIBLE),
    ([325, 330, 1], IMPOSSIBLE),
]
ROWS, BITS = [row for row, _ in READINGS], [int(bits) for _, bits in READINGS]


def test_each_reading_has_its_warnings_also_in_a_recording(tank_file, tmp_path):
    runner = Runner(tank_file, record_steps=16)
    for reading, bits in READINGS:
        action = runner.step(reading)
        assert (runner.status.ok, runner.status.warnings) == (True, bits)
        assert action == pytest.approx(Policy(tank_file)([reading])[0])
    runner.step([400, 361, 1e5])
    assert runner.status.element == 1
    assert (
        runner.counters.observation_out_of_range,
        runner.counters.observation_outside_space,
    ) == (6, 4)
    runner.dump(tmp_path / "steps.td3rec")
    assert read_recording(tmp_path / "steps.td3rec").records["warnings"].tolist()[:-1] == BITS
    assert runner.contract.metadata["td3.format_version"] == "1"


def test_fresh_episodes_of_a_short_run_do_not_warn(tank_file):
    runner, env, unseen = Runner(tank_file), Tank(), 0
    low, high = runner.contract.observation_low, runner.contract.observation_high
    for seed in range(1000, 1100):
        obs, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            unseen += ((obs < low) | (obs > high)).any()
            obs, _, _, truncated, _ = env.step(runner.step(obs))
    assert (unseen > 200, runner.counters.observation_out_of_range < 10) == (True, True)


def test_one_option_makes_it_a_fault(tank_file, memory_file):
    runner = Runner(
        tank_file,
        "hold",
        limit_to_space=True,
        observation_names=["pressure", "set_point", "temperature"],
    )
    for reading, bits in READINGS:
        runner.step(reading[::-1])
        assert runner.status.fault == (
            Fault.observation_beyond_limit if bits == IMPOSSIBLE else Fault.none
        )
    with pytest.raises(ValueError, match="limit_to_space needs a policy that states"):
        Runner(memory_file, limit_to_space=True)


def test_an_element_that_left_its_box_or_had_an_outlier_states_none(tmp_path):
    agent = Agent(Box(np.float32([0, 0, 0]), np.float32([1, 1, np.inf])), Box(-1, 1, (1,)), **SMALL)
    rows = np.random.default_rng(0).random((301, 3))
    rows[7, 1] = 1.01
    for obs, after in pairwise(rows):
        agent.observe(obs, [0], 0, after, False, False)
    contract = Policy(export(agent, tmp_path / "p.onnx")).contract
    assert contract.observation_space_low.tolist() == [0, -np.inf, 0]
    assert contract.observation_space_high.tolist() == [1, np.inf, np.inf]
    assert contract.observation_warning_high == pytest.approx([1, 1.5, 1.5], abs=0.03)


def test_an_outlier_does_not_stretch_the_range(short_run):
    class Glitch(gymnasium.Wrapper):
        calls = 0

        def step(self, action):
            obs, *rest = self.env.step(action)
            self.calls += 1
            return obs + [0, 0, 3e38 * (self.calls == 150)], *rest  # noqa: RUF005

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = short_run(Glitch(Tank()), steps=300, eval_episodes=0)
        contract = Policy(export(run, run.path / "p.onnx")).contract
    assert contract.observation_warning_high[2] < 11e4


def test_it_survives_an_import_and_inspect_shows_it(tank_file, command):
    assert command("import", tank_file, "-o", "again.onnx")[0] == 0
    first, again = (
        json.loads(command("inspect", each, "--json")[1])["contract"]
        for each in (tank_file, "again.onnx")
    )
    assert again["observation_space_low"] == [280, 300, 9e4]
    assert again["observation_warning_low"] == first["observation_warning_low"]
    assert "280 to 400" in command("inspect", tank_file)[1]


def test_replay_names_it(tank_file, command):
    np.savetxt("log.csv", [ROWS[0], ROWS[3], ROWS[5]], delimiter=",")
    findings = json.loads(command("replay", tank_file, "log.csv", "--json")[1])["findings"]
    assert [(f["element"], f["row"]) for f in findings if f["kind"] == "outside_space"] == [
        ("temperature", 3)
    ]


@pytest.mark.parametrize("is_limited", [0, 1])
def test_a_header_has_the_same(tank_file, tmp_path, is_limited):
    export(tank_file, tmp_path / "tank.h")
    rows = ", ".join("{%r, %r, %r}" % tuple(row) for row in ROWS)  # noqa: UP031
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "tank.h"
        int main(void) {{
          static tank_runner runner;
          const float rows[][3] = {{{rows}}};
          float action[2];
          for (int i = 0; i < {len(ROWS)}; ++i)
            printf("%u %d ", tank_observation_warnings(rows[i]),
                   tank_step(&runner, rows[i], action));
        }}""")
    options = ["-std=c99", "-Wall", "-Werror", f"-DTANK_LIMIT_TO_SPACE={is_limited}"]
    output_of("cc", *options, "main.c", "-lm", cwd=tmp_path)
    numbers = list(map(int, output_of("./a.out", cwd=tmp_path).split()))
    assert (numbers[::2], numbers[1::2]) == (
        BITS,
        [5 * is_limited * (b == IMPOSSIBLE) for b in BITS],
    )
