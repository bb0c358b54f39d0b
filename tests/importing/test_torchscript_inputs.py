"""TorchScript records no shapes. Those of its inputs are found, given or asked for."""

import warnings

import numpy as np
import pytest
import torch
from graphs import episode, imported, normal
from torch import Tensor, nn

from td3_serve import Runner
from td3_serve._shared.errors import UsageError


def saved(form, module, path, *shapes):
    examples = tuple(torch.zeros(shape) for shape in shapes)
    module.eval().requires_grad_(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if form == "script":
            torch.jit.script(module).save(path)
        elif form == "trace":
            torch.jit.trace(module, examples).save(path)
        else:  # which stores no examples
            torch.jit.trace(lambda *x: module(*x), examples).save(str(path))
    return path


def alone(module, rows, *sizes):
    parts = (torch.tensor(row[None]).split(sizes or len(row), 1) for row in rows)
    return np.array([module(*each).ravel() for each in parts])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(12, 64, batch_first=True), nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.gru(x.view(-1, 4, 12))[0][:, -1])


class AnyLength(Window):
    def forward(self, x):
        return self.head(self.gru(x.view(1, -1, 12))[0][:, -1])


class OverTime(Window):
    def forward(self, x):
        return self.head(self.gru(x)[0])


class Sliced(Window):
    def forward(self, x):
        frames = x.reshape(x.shape[:-1] + (4, 12))  # noqa: RUF005
        print("frames:", frames.shape[1:], frames)
        return self.head(self.gru(frames)[0][:, -1]).reshape(list(x.size()[:-1]) + [-1])  # noqa: RUF005


@pytest.mark.parametrize(
    ("form", "kind", "rows"),
    [
        *((form, Window, 1) for form in ("script", "trace", "function")),
        ("trace", Window, 32),
        ("trace", AnyLength, 1),
        ("script", Sliced, 1),
    ],
)
def test_a_reshape_to_any_number_of_rows_gives_one_action(tmp_path, form, kind, rows, capfd):
    module, observations = kind(), normal(5, 48)
    policy = imported(saved(form, module, tmp_path / "m.pt", (rows, 48)))
    assert "frames" not in capfd.readouterr().out
    np.testing.assert_allclose(policy(observations), alone(module, observations), atol=1e-5)


@pytest.mark.parametrize(
    "answer", [{"input_shape": ["x=1,48"]}, {"spec": 'observation = [{name = "a", size = 48}]'}]
)
def test_a_size_that_is_open_is_asked_for(tmp_path, answer):
    module, observations = AnyLength(), normal(5, 48)
    file = saved("script", module, tmp_path / "m.pt")
    with pytest.raises(UsageError, match=r"may have 12 or 24.*--input-shape x=1,SIZE"):
        imported(file)
    actions = episode(imported(file, **answer), observations)
    np.testing.assert_allclose(actions, alone(module, observations), atol=1e-5)


def test_traced_rows_that_are_time_are_not_taken_for_a_batch(tmp_path):
    with pytest.raises(UsageError, match="8 rows, which are no batch"):
        imported(saved("trace", OverTime(), tmp_path / "m.pt", (8, 12)))


@pytest.mark.parametrize(
    ("shape", "words"), [("y=1,48", "no input 'y'"), ("1,0", "above 0"), ("1,47", "fails on")]
)
def test_a_wrong_input_shape_is_named(tmp_path, shape, words):
    with pytest.raises(UsageError, match=words):
        imported(saved("script", Window(), tmp_path / "m.pt"), input_shape=[shape])


class Encoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(3, 8), nn.Linear(7, 8), nn.Linear(16, 2)

    def forward(self, joints, history):
        return self.head(torch.cat([self.a(joints), self.b(history)], -1).tanh())


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(10, 2)

    def forward(self, joints, history):
        return self.head(torch.cat([joints, history], 1))


class Swapped(Joined):
    def forward(self, joints, history, gain: float = 2.0):
        return gain * self.head(torch.cat([history, joints], 1))


@pytest.mark.parametrize("kind", [Encoders, Joined])
@pytest.mark.parametrize("form", ["script", "trace", "function"])
def test_several_inputs_are_joined(tmp_path, form, kind):
    module, rows = kind(), normal(5, 10)
    policy = imported(saved(form, module, tmp_path / "m.pt", (1, 3), (1, 7)))
    np.testing.assert_allclose(policy(rows), alone(module, rows, 3, 7), atol=1e-5)
    terms = list(policy.contract.observation_terms.values())
    assert terms == ([slice(0, 3), slice(3, 10)] if kind is Encoders or form == "trace" else [])


def test_a_split_that_matters_and_is_open_is_asked_for(tmp_path):
    module, rows = Swapped(), normal(5, 10)
    file = saved("script", module, tmp_path / "m.pt")
    with pytest.raises(UsageError, match="only the sum"):
        imported(file)
    policy = imported(file, input_shape=["joints=1,3"])
    action = Runner(policy).step({"history": rows[0, 3:], "joints": rows[0, :3]})
    np.testing.assert_allclose(action, alone(module, rows, 3, 7)[0], atol=1e-5)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, 2), nn.Linear(8, 2)

    def forward(self, obs, state: tuple[Tensor, Tensor] | None = None):
        out, after = self.lstm(obs[None], state)
        return self.head(out[0]), after


def test_memory_that_the_caller_carries_is_asked_about_and_becomes_the_state(tmp_path):
    module, rows = Stateful(), normal(6, 3)
    file = saved("script", module, tmp_path / "m.pt")
    for state in ([], ["state_0=output_1"]):
        with pytest.raises(UsageError, match=r"may be memory.*--state IN=output_\d"):
            imported(file, action_output="output_0", state=state)
    policy = imported(file, state=["state_0=output_1", "state_1=output_2"])
    expected = module.head(module.lstm(torch.tensor(rows))[0])
    np.testing.assert_allclose(episode(policy, rows), expected, atol=1e-5)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 8)

    def forward(self, obs, h):
        h = self.cell(obs, h)
        return h[:, :2], h


def test_a_traced_cell_imports(tmp_path):
    module, rows, state, expected = Cell(), normal(4, 3), torch.zeros(1, 8), []
    policy = imported(
        saved("trace", module, tmp_path / "m.pt", (1, 3), (1, 8)), state=["h=output_1"]
    )
    for row in rows:
        action, state = module(torch.tensor(row[None]), state)
        expected.append(action[0])
    np.testing.assert_allclose(episode(policy, rows), expected, atol=1e-5)
