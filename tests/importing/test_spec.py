"""`--spec`, on networks that give out what they take in."""

import numpy as np
import onnx
import pytest
from graphs import episode, imported, nodes_of, onnx_model, plain_actions, saved

from td3_serve import Runner
from td3_serve._shared.errors import UsageError


def echo(tmp_path, size, kept=None):
    model = onnx_model(
        nodes_of(("y = Gather x kept", {"axis": 1})),
        {"x": [1, size]},
        {"y": None},
        {"kept": np.array(kept or range(size))},
    )
    return saved(model, tmp_path / "echo.onnx")


def history(layout="by_term", order="oldest_first", fill="first", length=3):
    keys = f'length = {length}, layout = "{layout}", order = "{order}", fill = "{fill}"'
    return f"history = {{{keys}}}\n"


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        (("by_term", "oldest_first", "first"), [1, 1, 1, 10, 10], [1, 1, 2, 10, 20]),
        (("by_term", "newest_first", "zeros"), [1, 0, 0, 10, 0], [2, 1, 0, 20, 10]),
        (("by_frame", "oldest_first", "zeros"), [0, 0, 0, 1, 10], [0, 1, 10, 2, 20]),
        (("by_frame", "newest_first", "first"), [1, 10, 1, 10, 1], [2, 20, 1, 10, 1]),
    ],
)
def test_each_way_to_stack_a_history(tmp_path, settings, first, second):
    terms = 'observation = [{name = "a", size = 1}, {name = "b", size = 1, history = 2}]'
    policy = imported(echo(tmp_path, 5), spec=history(*settings) + terms)
    runner = Runner(policy)
    for _ in range(2):
        assert [runner.step(row).tolist() for row in ([1, 10], {"b": 20, "a": 2})] == [
            first,
            second,
        ]
        runner.reset()
    assert plain_actions(policy.path, [[1, 10], [2, 20]]).tolist() == [first, second]


def test_a_term_is_shifted_clipped_and_scaled_and_the_previous_action_is_the_networks(tmp_path):
    spec = """
    action = {scale = [2, 3], offset = 100, high = [106, 200], safe = [1, 2]}
    [[observation]]
    name = "last"
    source = "previous_action"
    [[observation]]
    name = "angle"
    size = 1
    offset = 1
    clip = [-1, 2]
    scale = 5
    """
    policy = imported(echo(tmp_path, 3, [2, 0]), spec=spec)
    assert episode(policy, [[9], [1.5], [0]]).tolist() == [[106, 100], [105, 130], [90, 107.5]]
    assert policy.contract.safe_action.tolist() == [1, 2]
    assert policy.contract.observation_names == ["angle"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('formula = "sb3", var = [4, 0]', [1, 10]),
        ('formula = "sb3", var = [4, 0], epsilon = 12, clip = 0.25', [0.25, 0.25]),
        ('formula = "rsl_rl", std = [2, 0]', [2 / 2.01, 100]),
        ('formula = "rl_games", var = [4, 0]', [2 / 4.00001**0.5, 5]),
        ('formula = "skrl", var = [4, 0]', [1, 5]),
        ('formula = "standard", var = [4, 0.25]', [1, 2]),
    ],
)
def test_each_normaliser_has_its_own_formula(tmp_path, table, expected):
    policy = imported(echo(tmp_path, 2), spec=f"normalizer = {{mean = [1, 2], {table}}}")
    np.testing.assert_allclose(policy([[3, 3]])[0], expected, rtol=1e-6)


def test_raw_clip_acts_before_the_scale_and_before_the_action_is_remembered(tmp_path):
    spec = """
    action = {raw_clip = [[-1, 1], [-50, 50]], scale = 2, offset = 10}
    observation = [{name = "last", source = "previous_action"}, {name = "angle", size = 1}]
    """
    policy = imported(echo(tmp_path, 3, [2, 0]), spec=spec)
    assert episode(policy, [[8], [-0.5], [0]]).tolist() == [[12, 10], [9, 12], [10, 9]]
    assert policy.contract.action_high.tolist() == [12, 110]


def test_sizes_that_do_not_add_up_are_shown_term_by_term(tmp_path):
    last = '{name = "last", source = "previous_action", history = 1}'
    terms = f'observation = [{{name = "spin", size = 3}}, {last}]'
    with pytest.raises(UsageError) as caught:
        imported(echo(tmp_path, 12, [0, 1]), spec=history() + terms)
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[0].endswith("add up to 11, but the network takes 12:")
    assert lines[1:] == ["spin 3 x 3 = 9", "last 2 x 1 = 2"]


TERM = '[[observation]]\nname = "q"\n'


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("# nothing yet", "is empty"),
        ("perod = 1", "Did you mean 'period'"),
        ("period = 0", "period: input should be greater than 0"),
        ("period = nan", "period"),
        ("action.scale = [1, 2, 3]", "scale has 3 numbers instead of 2"),
        ('action.scale = "0.25"', "action.scale must be a number or a list"),
        ('action.names = ["a"]', "1 names, but the network gives 2"),
        ('action.names = ["a", "a"]', "'a' is given twice"),
        ("action.raw_clip = 1", "raw_clip must be .low, high."),
        ("action.raw_clip = [1, -1]", "raw_clip must be one"),
        ("action = {low = 1, high = 0}", "low must be below"),
        ("action = {high = 1, safe = 2}", "safe action 0 is 2"),
        ("action.extras.kp = [1]", "kp has 1 numbers instead of 2"),
        (f"history.length = 2\n{TERM}size = 1", "history.layout is missing, and has no default"),
        (f"{TERM}size = 1\nhistory = 2", "must give length, layout, order and fill"),
        (history(), "needs the .*terms"),
        (TERM, "needs `size` or `names`"),
        (f'{TERM}size = 2\nnames = ["x"]', "sizes 1 and 2 at once"),
        (f"{TERM}size = 2\nscal = 1", "observation.q: there is no key 'scal'"),
        (f"{TERM}size = 2\nclip = [1, 0]", "q's clip must be"),
        (f"{TERM}size = 2\nclip = 5", "observation.q.clip must be .low, high."),
        (f'{TERM}offset = "action"', r"\[action\] has none"),
        (f'{TERM}source = "previous_action"', "no term that the caller gives"),
        ("normalizer.mean = [0, 0]", "formula is missing"),
        ('normalizer = {formula = "sb3", mean = [0, 0]}', "needs mean, and var or std"),
        ('normalizer = {formula = "sb3", mean = [0], var = [1]}', "takes 2 numbers"),
        (
            'normalizer = {formula = "standard", mean = [0, 0], std = [1, 0]}',
            "divisor 0 for element 1",
        ),
        ('normalizer = {formula = "sb3", file = "spec.toml"}', "not an .npz file"),
    ],
)
def test_a_mistake_in_a_spec_is_named(tmp_path, spec, words):
    with pytest.raises(UsageError, match=words):
        imported(echo(tmp_path, 2), spec=spec)


@pytest.mark.parametrize(
    ("flatten", "second"),
    [
        ("1.000,1.000", [1, 2, 10, 20]),
        ("0.000,0.000", [1, 10, 2, 20]),
        ("False,False", [1, 10, 2, 20]),
    ],
)
def test_mjlabs_history_is_by_frame_unless_it_is_flattened(tmp_path, flatten, second):
    for element, expected in enumerate(second):
        model = onnx.load(source := echo(tmp_path, 4, [element]))
        metadata = {"joint_names": "hip", "default_joint_pos": "0.000", "action_scale": "1.0"}
        metadata["observation_names"] = "joint_pos,joint_vel"
        metadata["observation_terms_history_length"] = "2.000,2.000"
        metadata["observation_terms_flatten_history_dim"] = flatten
        onnx.helper.set_model_props(model, metadata)
        with pytest.raises(UsageError, match="Wrote"):
            imported(saved(model, source))
        policy = imported(source, spec=tmp_path / "imported.spec.toml")
        assert episode(policy, [[1, 10], [2, 20]])[1, 0] == expected
