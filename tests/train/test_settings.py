import re
import tomllib
from pathlib import Path

import pytest

from td3_serve import UsageError
from td3_train import Config
from td3_train._config.presets import PRESETS
from td3_train._config.schema import first_update
from td3_train._config.settings import (
    amend,
    gather,
    merge,
    parse_assignments,
    read_settings,
    resolve,
    to_toml,
)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("td3", (256, 1_000_000, 25_000, "uniform", 25_000, 0.1)),
        ("huber", (256, 50_000, 1_000, "uniform", 1_000, 0.2)),
        ("tiny", (32, 30_000, 25_000, "uniform", 60, 0.1)),
        ("compact", (100, 1_000_000, 1_000, "gaussian", 1_000, 0.1)),
        ("ddpg", (256, 1_000_000, 25_000, "uniform", 25_000, 0.1)),
        ("oparl", (256, 1_000_000, 25_000, "uniform", 25_000, 0.1)),
        ("strong", (256, 1_000_000, 5_000, "uniform", 5_000, 0.1)),
    ],
)
def test_presets_collect_as_published(preset, expected):
    c = resolve({"preset": preset})
    assert (
        c.batch_size,
        c.buffer_size,
        c.warmup_steps,
        c.warmup_kind,
        first_update(c),
        c.exploration_noise,
    ) == expected


def test_derived_settings():
    assert resolve({"steps": 20_000}).warmup_steps == 2_000
    assert resolve({"steps": 20_000, "warmup_steps": 5_000}).warmup_steps == 5_000
    assert first_update(resolve({"preset": "compact", "batch_size": 64})) == 640


def test_the_preset_then_the_file_then_single_settings(tmp_path):
    (tmp_path / "c.toml").write_text(
        'preset = "tiny"\ntau = 0.1\ngamma = 0.9\n[env_kwargs]\na = 1\nb = 2\n'
    )
    config = resolve(
        merge(
            read_settings(tmp_path / "c.toml"), parse_assignments(["gamma=0.8", "env_kwargs.b=x"])
        )
    )
    assert (config.batch_size, config.tau, config.gamma) == (32, 0.1, 0.8)
    assert config.env_kwargs == {"a": 1, "b": "x"}
    assert resolve(tomllib.loads(to_toml(config))) == config
    with pytest.raises(ValueError, match="frozen"):
        config.gamma = 0.5


@pytest.fixture
def again(tmp_path):
    """The config of a run that is given another's config.toml."""

    def again(config, **settings):
        (tmp_path / "config.toml").write_text(to_toml(config))
        return resolve(gather(tmp_path / "config.toml", settings, None, None))

    return again


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"normalize_observations": "auto", "learning_starts": None},
        {"stochastic_actor": False, "final_lr_share": 1},
        {"stochastic_actor": True, "final_lr_share": 0.5, "lr_decay_updates": 7, "warmup_steps": 3},
    ],
)
def test_a_runs_config_means_that_run_again(again, preset, settings):
    config = resolve({"preset": preset, **settings})
    assert again(config) == config


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("changes", [{"steps": 100_000}, {"batch_size": 64, "updates_per_step": 2}])
def test_what_a_run_had_derived_follows_the_settings_of_the_next(again, preset, changes):
    first = {"preset": preset, "steps": 1000}
    assert again(resolve(first), **changes) == resolve(first | changes)


def test_a_schedule_that_was_chosen_stays_and_another_follows_edited_steps(again):
    chosen = again(
        resolve({"preset": "strong", "warmup_steps": 3, "lr_decay_updates": 7}), steps=99
    )
    assert (chosen.warmup_steps, chosen.lr_decay_updates) == (3, 7)
    edited = tomllib.loads(to_toml(resolve({"preset": "strong"}))) | {"steps": 100_000}
    assert resolve(edited).lr_decay_updates == 95_000


def test_only_what_is_chosen_beside_a_whole_config_needs_an_effect(again):
    strong = resolve({"preset": "strong"})
    assert again(strong, stochastic_actor=False, final_lr_share=1).lr_decay_updates is None
    assert again(amend(strong, {"steps": 2_000_000, "final_lr_share": 1})).final_lr_share == 1
    with pytest.raises(UsageError, match="actor_deviation needs"):
        again(resolve({}), actor_deviation=0.3)
    with pytest.raises(UsageError, match="exploration_noise needs"):
        amend(strong, {"exploration_noise": 0.3})


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("actor_hidden=64,32", (64, 32)),
        ("actor_hidden=[64, 32]", (64, 32)),
        ("actor_hidden=64", (64,)),
        ("actor_hidden=[]", ()),
        ("buffer_size=1e5", 100_000),
        ("gamma=.9", 0.9),
        ("previous_action=True", True),
        ("Actor-Activation=SiLU", "silu"),
        ("action_names=hip,knee", ("hip", "knee")),
        ("action_low=-1", (-1,)),
        ("period=none", None),
    ],
)
def test_values_as_people_type_them(assignment, value):
    settings = parse_assignments([assignment])
    assert getattr(resolve(settings), *settings) == value


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("gama=0.9", "Did you mean 'gamma'"),
        ("learning_rate=1e-3", "'actor_lr' and 'critic_lr'"),
        ("gamma=1.5", "gamma cannot be 1.5: it should be less than or equal to 1"),
        ("gamma=nan", "gamma cannot be nan"),
        ("gamma=0,9", "gamma cannot be '0,9'"),
        ("batch_size=true", "batch_size cannot be True"),
        ("batch_size=2.5", "batch_size cannot be 2.5"),
        ("actor_hidden=64,0", "actor_hidden cannot be"),
        ("loss=l1", "'squared' or 'huber'"),
        ("buffer_size=10", "at least batch_size"),
        ("critic_members=2", "from 0 to 1"),
        ("preset=tiney", "Did you mean 'tiny'"),
        ("gamma", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(assignment, words):
    with pytest.raises(ValueError, match=words):
        resolve(parse_assignments([assignment]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = line_end.join(["# é", "Gamma = 0.9", 'action-names = ["é"]', ""])
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    assert read_settings(tmp_path / "c.toml") == {"gamma": 0.9, "action_names": ["é"]}


def test_the_docs_explain_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert set(Config.model_fields) <= set(re.findall(r"`(\w+)`", page))


def test_a_config_in_a_windows_code_page_is_read_unless_a_value_would_change(tmp_path):
    (path := tmp_path / "c.toml").write_bytes("gamma = 0.9  # at 20 \xb0C\r\n".encode("cp1252"))
    assert read_settings(path) == {"gamma": 0.9}
    path.write_bytes('action_names = ["h\xfcfte"]'.encode("cp1252"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read_settings(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps =\xa05", "line 1.*no-break space"),
        ("seed = 1\npreset = \u201ctiny\u201d", "line 2.*left double quotation mark"),
        ("gamma = 0,9", "line 1.*gamma = 0,9"),
        ("steps = " + "9" * 5000, "not valid TOML"),
        ("#" * (1 << 21), "limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_that_is_not_toml_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "c.toml").write_text(text, "utf-8")
    with pytest.raises(UsageError, match=words):
        read_settings(tmp_path / "c.toml")
