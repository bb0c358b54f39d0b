"""`td3 replay`."""

import io
import json
import tracemalloc

import numpy as np
import pytest
from graphs import episode, imported, nodes_of, normal, onnx_model, saved
from programs import td3

from td3_serve import Policy
from td3_serve._logs import arrays, text
from td3_serve._replay import replay
from td3_serve._shared.errors import UsageError

SPEC = """
action.names = ["=left", "right", "tail"]
observation = [
  {name = "joint", names = ["hip", "knee"], range = [-3.2, 3.2]},
  {name = "speed", size = 1},
]
"""
NAMES = ["joint.hip", "joint.knee", "speed"]
ROWS = np.array([[0.5, -1.25, 1234.5], [1.5, 0.125, -2], [-0.75, 3, 1e-3]])


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Its action is its observation."""
    model = onnx_model(nodes_of("y = Identity x"), {"x": [1, 3]}, {"y": None})
    return Policy(saved(model, tmp_path_factory.mktemp("replay") / "bare.onnx"))


@pytest.fixture(scope="module")
def named(bare):
    return imported(bare.path, spec=SPEC)


def written(path, rows, names=NAMES):
    np.savetxt(path, rows, delimiter=",", header=",".join(names), comments="")
    return path


def actions_of(policy, log):
    replay(policy, log, output=log.with_name("actions.csv"))
    return np.loadtxt(log.with_name("actions.csv"), delimiter=",", skiprows=1, ndmin=2)


CLEAN = "joint.hip,joint.knee,speed\n0.5,-1.25,1234.5\n1.5,0.125,-2\n-0.75,3,0.001\n"
HEADER, BODY = CLEAN.split("\n", 1)
TEXTS = {
    "clean": CLEAN,
    "reordered": "note,speed,joint.knee,joint.hip\n"
    'x,1234.5,-1.25,.5\n"a,b",-2,0.125,1.5\n,1E-3,3,-.75',
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "spaces": "# " + CLEAN.replace(",", "   "),
    "german": "sep=;\n"
    + HEADER.replace(",", ";")
    + "\n0,5;-1,25;1.234,5\n1,5;0,125;\u22122\n-0,75;3;1,0E-03\n",
    "quoted": '"joint.hip","joint.knee","speed"\n'
    '"0.5","-1.25","1,234.5"\n1.5,0.125,-2\n-0.75,3,0.001\n',
    "spreadsheet": f"Run 7,,\nrate,50,\n,,\n{HEADER}\nrad,rad,m/s\n{BODY},,\nTotal,1,2\n",
    "restarted": CLEAN.replace("\n1.5", f"\n# restart\n{HEADER}\n\n1.5"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "other spelling": "Joint/Hip (rad),JOINT_KNEE [rad],obs.speed\n" + BODY,
    "by number": "joint[0],joint[1],speed[0]\n" + BODY,
    "from one": "obs1,obs2,obs3\n" + BODY,
    "no header": BODY,
    "pandas": ",0,1,2\n" + "".join(f"{i},{line}\n" for i, line in enumerate(BODY.split())),
    "a topic": "/robot/speed,/robot/joint/knee,/robot/joint/hip\n"
    + "".join(",".join(line.split(",")[::-1]) + "\n" for line in BODY.split()),
    "rostopic": "%time,field.data2,field.data1,field.data0\n"
    + "".join(f"9,{','.join(line.split(',')[::-1])}\n" for line in BODY.split()),
    "savetxt": "# speed,joint.knee,joint.hip\n"
    + "".join(" ".join(line.split(",")[::-1]) + "\n" for line in BODY.split()),
    "timed pandas": "time,1,2,3\n" + "".join(f"9,{line}\n" for line in BODY.split()) + "Max,9,9,9",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", TEXTS)
def test_text_as_people_save_it_reads_like_the_clean_log(tmp_path, named, form, encoding):
    (tmp_path / "log.csv").write_bytes(TEXTS[form].encode(encoding))
    np.testing.assert_allclose(actions_of(named, tmp_path / "log.csv"), ROWS, rtol=1e-7)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**named_arrays):
    np.savez_compressed(file := io.BytesIO(), **named_arrays)
    return file.getvalue()


ARRAYS = {
    "npy": npy(ROWS),
    "fortran": npy(np.asfortranarray(ROWS)),
    "big-endian with a batch": npy(ROWS[:, None].astype(">f4")),
    "records": npy(
        np.rec.fromarrays([ROWS[:, 2], ROWS[:, :2]], dtype=[("speed", "f8"), ("joint", "f8", 2)])
    ),
    "one array": npz(arr_0=ROWS),
    "obs": npz(rewards=np.zeros(3), obs=ROWS, rate=50, infos=np.array([{}], object)),
    "terms": npz(speed=ROWS[:, 2], joint=ROWS[:, :2], camera=np.zeros((1, 9))),
    "a last observation": npz(obs=np.r_[ROWS, ROWS[:1]], actions=ROWS),
    "with names": npz(obs=ROWS[:, ::-1], names=NAMES[::-1]),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_in_each_arrangement(tmp_path, named, form):
    (tmp_path / "log").write_bytes(ARRAYS[form])
    np.testing.assert_allclose(actions_of(named, tmp_path / "log"), ROWS, rtol=1e-7)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        (CLEAN.replace("knee", "kneee"), "no column for 'joint.knee'. Did you mean 'joint.kneee'"),
        (CLEAN.replace("0.125", "oops"), "line 3, column 'joint.knee': 'oops'"),
        (CLEAN.replace("0.125", "1_0"), "line 3"),
        (CLEAN.replace("0.125", '"0,125"'), "line 3"),
        (CLEAN.replace("0.125,", ""), "line 3 has 2 values instead of 3"),
        (CLEAN.replace("0.125", "0,125"), "line 3 has 4 values instead of 3"),
        (HEADER + '\n1,2,"1,234"\n', "decimals or thousands"),
        (HEADER + ",Speed,speed\n1,2,3,4,5\n", "name the same element"),
        ("time,a,b\n1,2,3\n", "but the policy takes 3"),
        ("knee,hip,pace\n1,2,3\n", "Name them 'joint.hip'"),
        (npz(obs=ROWS, names=np.array(NAMES, object)), "'names' is pickled"),
        ("1,2\n3,4\n", "2 columns without names, but the policy takes 3"),
        (npy(ROWS)[:-9], "truncated"),
        (npz(obs=ROWS)[:-9], "truncated"),
        (npy(np.array([[{}]], object)), "pickled"),
        (npz(speed=ROWS[:2, 2], joint=ROWS[:, :2]), "'speed' has 2 rows"),
        (bytes(range(256)), "neither text nor"),
    ],
)
def test_a_log_that_cannot_be_read_is_explained_and_loses_nothing(tmp_path, named, content, words):
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    earlier = actions_of(named, written(tmp_path / "good.csv", ROWS))
    with pytest.raises(UsageError, match=words):
        actions_of(named, tmp_path / "log")
    assert np.array_equal(np.loadtxt(tmp_path / "actions.csv", delimiter=",", skiprows=1), earlier)


def test_a_last_row_that_was_cut_off_is_left_out(tmp_path, named):
    (tmp_path / "log.csv").write_text(CLEAN + "0.5,-1")
    with pytest.warns(UserWarning, match="line 5"):
        assert len(actions_of(named, tmp_path / "log.csv")) == 3
    assert (tmp_path / "actions.csv").read_text().startswith("'=left,right,tail\n")
    with pytest.raises(UsageError, match="overwrite"):
        replay(named, tmp_path / "log.csv", output=tmp_path / "log.csv")


def findings(policy, tmp_path, rows, reference=None, names=NAMES, **options):
    if reference is not None:
        options["reference"] = written(tmp_path / "good.csv", reference, names[:3])
    report = replay(policy, written(tmp_path / "log.csv", rows, names), **options)
    return [(each["element"], each["kind"], each["row"]) for each in report["findings"]], str(
        report
    )


@pytest.fixture
def rows(monkeypatch):
    """A healthy log, which is read in many pieces."""
    monkeypatch.setattr(text, "PIECE", 111)
    return normal(400, 3).astype(float) * 0.4


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_log_has_no_findings(tmp_path, named, rows, seed):
    assert findings(named, tmp_path, rows, normal(300, 3, seed=seed) * 0.4)[0] == []


def test_a_joint_in_degrees_is_named(tmp_path, named, rows):
    rows[:, 1] = np.degrees(rows[:, 1])
    rows[9, 1] = 199  # a glitch does not hide it
    found, report = findings(named, tmp_path, rows)
    assert found == [("joint.knee", "unit", None), ("policy", "runaway", 10)]
    assert "factor of 57.3 (degrees for radians)" in report


@pytest.mark.parametrize(
    ("factor", "words"), [(1000, "millimetres"), (np.pi / 180, "radians for degrees")]
)
def test_a_known_good_log_gives_ranges_where_the_policy_has_none(
    tmp_path, bare, rows, factor, words
):
    found, report = findings(bare, tmp_path, rows * [1, 1, factor], rows[::2])
    assert found == [("obs.2", "unit", None)]
    assert words in report


def test_a_whole_log_in_the_wrong_unit(tmp_path, bare, rows):
    found, _ = findings(bare, tmp_path, np.radians(rows), rows)
    assert found == [(f"obs.{i}", "unit", None) for i in range(3)]


def test_an_action_that_runs_away_is_a_finding(tmp_path, named, rows):
    rows[7, 2] = 1e4
    assert findings(named, tmp_path, rows)[0] == [("policy", "runaway", 8)]


def test_a_log_from_a_pipe(named):
    done = td3("replay", named.path, "/dev/stdin", "--json", input=HEADER + "\n" + BODY * 2000)
    assert json.loads(done.stdout)["rows"] == 6000


def test_each_kind_of_finding_has_its_element_and_row(tmp_path, named, rows):
    rows[70, 0], rows[99, 0], rows[150:300, 1], rows[:, 2] = np.nan, 40, rows[150, 1], 0
    assert findings(named, tmp_path, rows)[0] == [
        ("joint.hip", "non_finite", 71),
        ("joint.hip", "outside", 100),
        ("joint.knee", "stuck", 151),
        ("speed", "stuck", None),
    ]
    actions = actions_of(named, tmp_path / "log.csv")
    assert np.flatnonzero(np.isnan(actions).any(1)).tolist() == [70]


def test_a_command_a_limit_and_a_settled_value_are_not_stuck(tmp_path, named, rows):
    rows[:, 0] = np.repeat([0, 1, 0.5, 0], 100)
    rows[100:200, 1] = 3
    rows[:, 2] = 1 + 0.93 ** np.arange(400) * (-1) ** np.arange(400)
    assert findings(named, tmp_path, rows)[0] == []
    rows[:, 2] = 0
    assert findings(named, tmp_path, rows, rows)[0] == []


def test_logged_actions_are_compared(tmp_path, named, rows):
    logged = np.c_[rows[:, 0], np.r_[0, rows[:-1, 1]], rows[:, 2]].round(3)
    logged[0, 1], logged[200, 2] = rows[0, 1], 9
    names = [*NAMES, "action_0", "action/right", "tail"]
    found, report = findings(named, tmp_path, np.c_[rows, logged], names=names)
    assert [each[:2] for each in found] == [("right", "differs"), ("tail", "differs")]
    assert found[1][2] == 201
    assert report.count("one step late") == 1
    assert len(findings(named, tmp_path, np.c_[rows, logged], names=names, tolerance=1e-5)[0]) == 3


@pytest.mark.parametrize(
    ("column", "marks"),
    [("reset", [0, 0, 0, 1, 0, 0]), ("done", [0, 0, 1, 0, 0, 0]), ("episode", [4, 4, 4, 5, 5, 5])],
)
def test_memory_runs_on_across_pieces_and_starts_anew_with_each_episode(
    tmp_path, memory_file, monkeypatch, column, marks
):
    monkeypatch.setattr(text, "PIECE", 3)
    policy, rows = Policy(memory_file), normal(6, 2)
    actions = actions_of(
        policy, written(tmp_path / "log.csv", np.c_[marks, rows], [column, "obs_0", "obs_1"])
    )
    np.testing.assert_allclose(
        actions, np.r_[episode(policy, rows[:3]), episode(policy, rows[3:])], rtol=1e-7
    )


@pytest.mark.parametrize("kind", ["csv", "npy"])
def test_a_long_log_streams(tmp_path, named, monkeypatch, kind):
    for module in (text, arrays):
        monkeypatch.setattr(module, "PIECE", 3000)
    peaks = []
    for count in (5000, 50_000):
        rows, log = normal(count, 3) / 2, tmp_path / f"log.{kind}"
        np.save(log, rows) if kind == "npy" else written(log, rows)
        tracemalloc.start()
        assert replay(named, log, output=tmp_path / "actions.csv")["rows"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_findings_fail_the_command_only_when_strict(tmp_path, named):
    log = written(tmp_path / "log.csv", normal(5000, 3) * [0.3, 30, 1])
    done = td3("replay", named.path, log, "--plot", tmp_path / "plot.svg")
    assert done.returncode == 0
    assert "joint.knee: unit" in done.stdout
    assert "joint.knee: unit" in (tmp_path / "plot.svg").read_text()
    done = td3("replay", named.path, log, "--strict", "--json")
    assert (done.returncode, json.loads(done.stdout)["rows"]) == (1, 5000)
