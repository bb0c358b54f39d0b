"""`td3 eval --against` and `--plot`."""

import functools
import itertools
import json
import runpy
import shutil
import threading
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from agents import box, small_agent
from graphs import imported, nodes_of, normal, onnx_model, saved
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from matplotlib.figure import Figure
from scipy import stats

from td3_serve import Policy, UsageError
from td3_train import evaluate, export
from td3_train._evaluate.comparison import compare

TANK = Path(__file__).parents[2] / "examples" / "heated_tank.py"


class Level(gymnasium.Env):
    """The action moves a level, whose square is the cost. Episodes differ in their lengths."""

    dt = 0.5

    def __init__(self, size=1):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = box([-10], [10], np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.left = self.np_random.uniform(1, 2), self.np_random.integers(3, 7)
        return self.observe(), {}

    def step(self, action):
        self.level, self.left = self.level + action[0], self.left - 1
        return self.observe(), -(self.level**2), False, bool(self.left == 0), {}

    def observe(self):
        return np.full(self.observation_space.shape, self.level)


def agent_for(env, **settings):
    return small_agent(env.observation_space, env.action_space, **settings)


@pytest.fixture(scope="module")
def agent():
    return agent_for(Level())


@pytest.fixture
def figures(monkeypatch):
    kept, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (kept.append(f), save(f, *a, **k)))
    return kept


def plain_loop(env, new_controller, seeds, most=100):
    returns = []
    for seed in seeds:
        observation, control, total = env.reset(seed=seed)[0], new_controller(), 0
        for _ in range(most):
            observation, reward, _, is_over, _ = env.step(np.ravel(control(observation)))
            total += reward
            if is_over:
                break
        returns.append(total)
    return returns


class PI:
    def __init__(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += observation[0]
        return -0.5 * observation[0] - 0.1 * self.total


def idle(observation):
    return 0


CLASS = """
class PI:
    def __init__(self): self.total = 0.0
    def step(self, o):
        self.total += o[0]
        return -0.5 * o[0] - 0.1 * self.total
    __call__ = step
"""
FACTORY = """
def make(kp=0.5):
    total = 0.0
    def control(o):
        nonlocal total
        total += o[0]
        return [-kp * o[0] - 0.1 * total]
    return control
"""
GLOBALS = """
total = 0.0
def integrate(error):
    global total
    total += error
def pid(o):
    integrate(o[0])
    return np.array([-0.5 * o[0] - 0.1 * total])
"""
RESET = "class Own(PI):\n  def reset(self): self.total = 0.0\nown = Own()\nown.total = 99\n"
HISTORY = "return -0.5 * o[0] - 0.1 * sum({0}.append(o[0]) or {0})"
FORMS = {
    "class": CLASS + "pid = PI",
    "object": CLASS + "pid = PI()",
    "method": CLASS + "pid = PI().step",
    "global object": CLASS + "loops = {'level': PI()}\npid = lambda o: loops['level'](o)",
    "reset": CLASS + RESET + "pid = own",
    "method with reset": CLASS + RESET + "pid = own.step",
    "factory": FACTORY + "pid = make",
    "closure": FACTORY + "pid = make()",
    "partial": FACTORY + "pid = functools.partial(lambda f, o: f(o), make())",
    "closures in a list": FACTORY + "loops = [make()]\npid = lambda o: loops[0](o)",
    "decorated": FACTORY + "import torch\npid = torch.no_grad()(make())",
    "globals": GLOBALS,
    "default": f"def pid(o, past=[]): {HISTORY.format('past')}",
    "attribute": f"def pid(o): {HISTORY.format('pid.past')}\npid.past = []",
}


def vector(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([Level] * 3, autoreset_mode=mode)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_env", [Level, vector])
@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_controllers_state_stays_within_its_episode(agent, tmp_path, form, is_file, make_env):
    (file := tmp_path / "control.py").write_text(f"import functools, numpy as np\n{FORMS[form]}")
    exec(file.read_text(), names := {})
    other = f"{file}:pid" if is_file else names["pid"]
    result = evaluate(agent, make_env, against=other, episodes=5, seed=7)
    assert result.against.returns == pytest.approx(plain_loop(Level(), PI, range(7, 12)), 1e-12)


@pytest.mark.filterwarnings("error")
def test_state_in_a_module_beside_the_controller_stays_within_its_episode(agent, tmp_path):
    (tmp_path / "plant_loops.py").write_text(f"import numpy as np\n{GLOBALS}")
    (tmp_path / "control.py").write_text("from plant_loops import pid")
    result = evaluate(agent, Level, against=f"{tmp_path}/control.py:pid")
    assert result.against.returns == pytest.approx(plain_loop(Level(), PI, range(10)))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_the_comparison_of_a_single_one(agent, mode):
    single, several = (evaluate(agent, e, against=PI, episodes=7) for e in (Level(), vector(mode)))
    assert several.against.lengths == single.against.lengths
    assert several.difference.interval == pytest.approx(single.difference.interval, 1e-4)


def test_state_that_no_copy_reaches_forbids_a_verdict(agent):
    class Locked(PI):
        def __init__(self):
            self.total, self.lock = 0.0, threading.Lock()

    with pytest.warns(UserWarning, match="state that outlasts an episode"):
        assert evaluate(agent, Level, against=Locked()).difference.better is None
    Locked.reset = Locked.__init__
    assert evaluate(agent, Level, against=Locked()).difference.better == "against"


@pytest.mark.filterwarnings("ignore:Neither")
def test_a_controller_that_looks_into_the_env_sees_the_running_one(agent):
    inner = Level()
    result = evaluate(agent, wrappers.TimeLimit(inner, 9), against=lambda _: -inner.level)
    assert result.against.returns == [0] * 10


def test_the_function_sees_a_dict_in_float64_and_may_change_it():
    class Counter(Level):
        def __init__(self):
            super().__init__()
            part = self.observation_space
            self.observation_space = spaces.Dict(count=part, pair=spaces.Tuple([part, part]))

        def observe(self):
            self.count = np.array([2e7 + self.level])
            return {"count": self.count, "pair": (np.zeros(1), np.array([2e7]))}

        def step(self, action):
            assert self.count[0] > 1e7
            return super().step(action)

    def cancel(observation):
        observation["count"] -= observation["pair"][1]
        return torch.from_numpy(-observation["count"])

    for env in (Counter(), SyncVectorEnv([Counter] * 2)):
        result = evaluate(agent_for(Counter(), action_low=0), env, against=cancel, episodes=3)
        assert result.against.returns == pytest.approx([0] * 3, abs=1e-12)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("def pid(o):\n return 1 / 0", r"episode 1, step 1: ZeroDivisionError.*control.py, line 2"),
        ("def pid(o): raise SystemExit(0)", "step 1: SystemExit"),
        ("def pid(o): return float('nan') if o[0] > 3 else 1", "step 3: the action is NaN"),
        ("def pid(o): return [1, 2]", "has 2 elements instead of 1"),
        ("def pid(o): pass", "must be a number, .* not None"),
        ("def pid(o): return '1'", "must be a number"),
        ("def pid(o): return [1], {}", "must be a number"),
        ("def pid(o, setpoint): return 0", "missing 1 required .* 'setpoint'"),
        ("class pid: pass", "needs a __call__ method"),
        ("def pdi(o): return 0", "no function 'pid'. Did you mean 'pdi'"),
        ("def pid(o:", "could not be made: SyntaxError"),
    ],
)
def test_a_mistake_in_the_function_is_named(agent, tmp_path, text, said):
    (file := tmp_path / "control.py").write_text(text)
    with pytest.raises(UsageError, match=f"^control.py:pid: .*{said}"):
        evaluate(agent, Level, against=f"{file}:pid")


@pytest.mark.parametrize(
    ("other", "said"),
    [("pid.py", "as in pid.py:pid"), ("pid.py:f", "no file pid.py"), ("runs/x", "does not exist")],
)
def test_an_opponent_that_is_not_there_is_named(command, policy_file, other, said):
    status, out, errors = command("eval", policy_file, "--against", other)
    assert (status, out) == (2, "")
    assert said in errors


def test_an_action_out_of_bounds_is_clipped_and_named(agent):
    with pytest.warns(UserWarning, match="step 1, action 0 was 25, outside -10 to 10"):
        result = evaluate(agent, Level, against=lambda _: 25, episodes=2)
    assert result.against.returns == plain_loop(Level(), lambda: lambda _: 10, range(2))


def test_the_interval_is_that_of_the_paired_t_test(agent):
    for count in (2, 3, 30):
        result = evaluate(agent, Level, against=PI, episodes=count)
        test = stats.ttest_rel(result.returns, result.against.returns)
        assert result.difference.interval == pytest.approx(tuple(test.confidence_interval()))
        assert result.difference.better == ("against" if test.pvalue < 0.05 else None)
    assert result.returns == evaluate(agent, Level, episodes=30).returns
    assert result.difference.verdict.startswith("PI is better")


def test_one_comparison_of_equals_in_twenty_names_a_winner():
    random, starts = np.random.default_rng(0), [range(4)] * 2
    returns = random.normal(0, 1, (600, 2, 4)) + random.normal(0, 100, (600, 1, 4))
    winners = sum(compare("ab", each.tolist(), starts).better is not None for each in returns)
    assert stats.binomtest(winners, 600, 0.05).pvalue > 0.01


@pytest.mark.parametrize(("count", "better"), [(2, None), (5, None), (6, "source")])
def test_a_few_equal_differences_are_no_evidence(count, better):
    assert compare("ab", [[1] * count, [0] * count], [range(count)] * 2).better == better


def test_one_episode_or_one_that_repeats_gives_no_interval(agent):
    class Fixed(Level):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=0)

    for env, count, said in ((Level, 1, "One episode cannot"), (Fixed, 10, "count as one")):
        difference = evaluate(agent, env, against=PI, episodes=count).difference
        assert (difference.interval, difference.better) == (None, None)
        assert said in difference.verdict


@pytest.mark.parametrize("fault", ["ignores its seed", "wears"])
def test_an_env_that_gives_the_two_other_episodes_forbids_a_verdict(agent, fault):
    seeds = itertools.count()

    class Faulty(Level):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed if fault == "wears" else next(seeds))
            self.level += 1e-3 * next(seeds)
            return self.observe(), {}

    with pytest.warns(UserWarning, match="10 of 10 episodes began with other observations"):
        difference = evaluate(agent, Faulty, against=PI).difference
    assert (difference.same_episodes, difference.better) == (False, None)


def test_every_kind_of_opponent_scores_as_it_does_alone(run, policy_file):
    options = {"episodes": 2, "max_steps": 20, "env_kwargs": {"g": 3.0}}
    first = agent_for(gymnasium.make("Pendulum-v1"), action_high=0.5)
    for other in (
        run,
        run.path / "latest.safetensors",
        policy_file,
        Policy(policy_file),
        run.agent,
    ):
        with pytest.warns(UserWarning, match="cut at the cap of 20"):
            both, alone = evaluate(first, against=other, **options), evaluate(other, **options)
        assert both.against == alone
        assert both.returns != alone.returns
        assert both.lengths == [20, 20]


def test_the_command_reports_in_words_and_in_json(command, run):
    Path("control.py").write_text("def push(observation): return 2")
    arguments = "eval", run.path, "--against", "control.py:push", "--episodes", 3
    report = json.loads(command(*arguments, "--json")[1])
    expected = plain_loop(gymnasium.make("Pendulum-v1"), lambda: lambda _: 2.0, range(3), 200)
    assert report["against"]["returns"] == pytest.approx(expected, 1e-4)
    difference = report["difference"]
    assert difference["mean"] == pytest.approx(report["mean_return"] - np.mean(expected), 1e-3)
    status, out, _ = command(*arguments)
    assert status == 0
    assert "95% interval {:.1f} to {:.1f}".format(*difference["interval"]) in out
    assert difference["verdict"] in out


def test_a_run_against_its_own_copy_is_a_draw(run, tmp_path):
    copied = shutil.copytree(run.path, tmp_path / "copy")
    difference = evaluate(run, against=copied, episodes=2).difference
    assert (difference.mean, difference.better) == (0, None)
    assert "same return in every episode" in difference.verdict


def test_an_opponents_file_does_not_choose_the_env(short_run, agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(
        "import gymnasium\nopen('ran', 'w').close()\nmake = lambda: gymnasium.make('Pendulum-v1')"
    )
    file = export(short_run("own.py:make"), "policy.onnx")
    Path("ran").unlink()
    with pytest.raises(UsageError, match="name the env with --env"):
        evaluate(agent, against=file)
    assert not Path("ran").exists()


def test_policies_with_other_periods_or_orders_are_refused(tmp_path):
    def exported(name, **settings):
        return export(agent_for(Level(2), **settings), tmp_path / f"{name}.onnx")

    first = exported("first", period=0.5, observation_names=["a", "b"])
    with pytest.warns(UserWarning, match="slow.onnx: the policy's period"):  # noqa: SIM117
        with pytest.raises(UsageError, match=r"slow.onnx: its period is 1 s, .* 0.5 s"):
            evaluate(first, Level(2), against=exported("slow", period=1))
    with pytest.raises(UsageError, match="observations in another order, 'b', 'a'"):
        evaluate(first, Level(2), against=exported("swapped", observation_names=["b", "a"]))
    with pytest.raises(UsageError, match="the Agent \\(against\\): the env's observations are 2"):
        evaluate(agent_for(Level(2)), Level(2), against=agent_for(Level(3)))


def test_runs_that_were_trained_behind_other_wrappers_are_refused(short_run, tmp_path):
    with pytest.warns(UserWarning, match="TransformObservation"):
        scaled = short_run(wrappers.TransformObservation(Level(), np.cbrt, None))
    with pytest.raises(UsageError, match="trained behind 'TransformObservation'"):
        evaluate(short_run(Level(), out=tmp_path / "plain"), Level, against=scaled)


def test_each_acts_in_its_own_units_under_rescaled_actions(agent, tmp_path):
    def rescaled():
        return wrappers.RescaleAction(Level(), np.array([-1.0]), np.array([1.0]))

    with pytest.warns(UserWarning, match="acts beneath 'RescaleAction'"):
        result = evaluate(agent, rescaled, against=PI)
    assert result.against.returns == plain_loop(Level(), PI, range(10))

    nodes, weights = nodes_of("z = MatMul x w", "y = Tanh z"), {"w": normal(1, 1)}
    foreign = imported(
        saved(onnx_model(nodes, {"x": [1, 1]}, {"y": None}, weights), tmp_path / "n.onnx")
    )
    result = evaluate(agent, rescaled, against=foreign)
    expected = plain_loop(Level(), lambda: lambda o: 10 * np.tanh(o @ weights["w"]), range(10))
    assert result.against.returns == pytest.approx(expected, 1e-3)
    with pytest.raises(UsageError, match="other units"):
        evaluate(agent, rescaled, against=foreign, plot=tmp_path / "episode.png")
    with pytest.raises(UsageError, match="acts through 'NormalizeObservation'"):
        evaluate(agent, wrappers.NormalizeObservation(Level()), against=foreign)


@pytest.mark.filterwarnings("ignore:.*did not end")
def test_the_plot_has_the_tanks_first_episode_by_name_in_seconds(tmp_path, figures):
    tank = runpy.run_path(str(TANK))
    env, control = tank["make_env"](), tank["pi"]()
    options = {"max_steps": 30, "seed": 4, "episodes": 2, "plot": tmp_path / "tank.png"}
    evaluate(agent_for(env), f"{TANK}:make_env", against=f"{TANK}:pi", **options)
    panels = {axes.get_title("right"): axes.lines for axes in figures[0].axes}
    assert list(panels) == [*env.observation_names, "power (action)"]
    observation, rows = env.reset(seed=4)[0], []
    for _ in range(30):
        rows.append([*observation, power := control(observation)])
        observation = env.step([power])[0]
    for (_, line), expected in zip(panels.values(), np.transpose(rows), strict=True):
        np.testing.assert_allclose(line.get_xydata()[:30].T, [np.arange(30) * 10, expected], 1e-6)
    assert figures[0].get_supxlabel() == "time (s)"


def test_the_tanks_pi_holds_its_setpoint_and_nearby_gains_are_no_better():
    tank = runpy.run_path(str(TANK))
    kp, ki = tank["pi"].__defaults__

    def cost(*gains):
        new = functools.partial(tank["pi"], *gains)
        return -np.mean(plain_loop(tank["make_env"](), new, range(1000, 1020), 500))

    tuned = cost(kp, ki)
    assert tuned < 100 * 500 * 1.5**2  # kelvin
    assert all(tuned < 1.01 * cost(kp * a, ki * b) for a, b in [(0.6, 1), (1.6, 1), (1, 10)])


def test_a_plot_of_one_policy_has_a_hundred_names_as_plain_text(tmp_path, figures):
    env = Level(100)
    env.dt, env.observation_names = None, [r"$\oops{$", "_a\n", *map(str, range(98))]
    evaluate(agent_for(env), env, episodes=1, plot=tmp_path / "episode.svg")
    titles = [axes.get_title("right") for axes in figures[0].axes]
    assert titles == [r"$\oops{$", r"_a\n", *map(str, range(98)), "action.0 (action)"]
    assert figures[0].get_supxlabel() == "step"


def test_a_plot_replaces_only_an_earlier_plot(command, policy_file):
    arguments = "eval", policy_file, "--episodes", 1, "--plot", "episode.png"
    Path("episode.png").write_text("a photograph")
    assert "would overwrite" in command(*arguments)[2]
    assert Path("episode.png").read_text() == "a photograph"
    assert command(*arguments, "--force")[0] == command(*arguments)[0] == 0
    assert Path("episode.png").read_bytes().startswith(b"\x89PNG")


def test_a_video_has_the_episodes_of_both(agent, tmp_path):
    class Drawn(Level):
        def render(self):
            return np.zeros((16, 16, 3), np.uint8)

    result = evaluate(agent, Drawn(), against=idle, episodes=2, video=tmp_path / "both.mp4")
    frames = imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "both.mp4"))[0]
    assert frames == sum(result.lengths + result.against.lengths)
