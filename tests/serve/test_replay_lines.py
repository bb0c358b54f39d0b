"""Every line of a log is a row, or is reported with its number and the reason."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
from graphs import imported, nodes_of, normal, onnx_model, saved
from hypothesis import given, settings, strategies as st

from td3_serve import Recorder, Runner
from td3_serve._replay import replay
from td3_serve._shared.errors import UsageError

SPEC = 'observation = [{name = "joint", names = ["hip", "knee"]}, {name = "speed", size = 1}]'
HEADER = "joint.hip,joint.knee,speed"
ROWS = normal(200, 3).astype(float).round(4)
VALUES = [",".join(map(str, row)) for row in ROWS]
TIMED = [f"time,{HEADER}", *(f"{0.02 * i:.2f},{row}" for i, row in enumerate(VALUES))]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """Its action is its observation."""
    model = onnx_model(nodes_of("y = Identity x"), {"x": [1, 3]}, {"y": None})
    return imported(saved(model, tmp_path_factory.mktemp("lines") / "bare.onnx"), spec=SPEC)


@pytest.fixture(scope="module")
def read(policy):
    """Gives the rows that were replayed, the reason for each other line, and the report."""

    def call(content):
        log, actions = (policy.path.with_name(name) for name in ("log", "actions.csv"))
        log.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        with warnings.catch_warnings(action="ignore"):
            report = replay(policy, log, output=actions)
        reasons = {line: each["reason"] for each in report["left_out"] for line in each["lines"]}
        return np.loadtxt(actions, delimiter=",", skiprows=1, ndmin=2), reasons, report

    return call


def assert_whole(result, expected=ROWS):
    rows, reasons, _ = result
    np.testing.assert_allclose(rows, expected, rtol=1e-6)
    assert reasons == {}


def kinds(report):
    return [each["kind"] for each in report["findings"]]


@pytest.mark.parametrize("usual", ["idle", "50"])
@pytest.mark.parametrize("label", ["max", "#2", "Total:", "%5", "//a"])
@pytest.mark.parametrize("where", [range(0, 200, 2), range(140, 200), range(200), [77]])
def test_a_label_in_the_first_column_does_not_cost_its_row(read, usual, label, where):
    lines = [f"{label if i in where else usual},{row}" for i, row in enumerate(VALUES)]
    assert_whole(read([f"mode,{HEADER}", *lines]))


NOTES = {
    "an open quote": {20: '"bumped the table'},
    "two open quotes": {20: '"bumped', 150: '"again'},
    "an open quote and a quoted note": {20: '"bumped', 21: '"fine"'},
    "an open quote on the last row": {199: '"end'},
    "ditto marks": dict.fromkeys(range(1, 200), '"'),
    "inches": {5: '3" off', 9: 'a "b" c'},
    "an open list": {20: '"[1 2', 90: '3]"'},
    "line breaks within quotes": {3: '"one\ntwo, 2\n\nthree"', 4: '"a ""b""\nc"'},
    "other delimiters": dict.fromkeys(range(200), "IDLE|OK; 1"),
    "lists of any length": {i: f'"{[0.5] * (i % 9)}"' for i in range(200)},
}


@pytest.mark.parametrize("form", NOTES)
@pytest.mark.parametrize("place", [0, 2, 3])
def test_no_note_swallows_a_row(read, form, place):
    def line(values, note):
        cells = values.split(",")
        return ",".join([*cells[:place], note, *cells[place:]])

    lines = [line(row, NOTES[form].get(i, "ok")) for i, row in enumerate(VALUES)]
    assert_whole(read([line(HEADER, "note"), *lines]))


@pytest.mark.parametrize("name", ["", "timer_mode", "update"])
def test_a_column_of_labels_is_known_by_its_cells_whatever_its_name(read, name):
    lines = [f"{'max' if i % 2 else 'idle'},{row}" for i, row in enumerate(VALUES)]
    assert_whole(read([f"{name},{HEADER}", *lines]))


@pytest.mark.parametrize("delimiter", ",;\t| ")
@pytest.mark.parametrize(
    "titles",
    [["Run 7", "Date: 2027-01-02 10:00:00"], ["gains: 1;2;3;4;5"], ["# p: 1"] * 3000],
    ids=len,
)
def test_titles_do_not_decide_the_delimiter(read, titles, delimiter):
    rows, reasons, _ = read([*titles, *(line.replace(",", delimiter) for line in TIMED[:3])])
    np.testing.assert_allclose(rows, ROWS[:2], rtol=1e-6)
    assert len(reasons) == len(titles)


def test_ditto_marks_in_two_columns(read):
    lines = [f'",",{row}' for row in VALUES[1:]]
    assert_whole(read([f"who,where,{HEADER}", f"Ann,lab,{VALUES[0]}", *lines]))


@pytest.mark.parametrize("missing", ["", "None", "NA", "nan", "-", "#N/A"])
@pytest.mark.parametrize("time", ["{:.2f}", "2027-01-02 10:00:{:05.2f}"])
@pytest.mark.parametrize("count", [15, 150])
def test_rows_from_before_the_sensors_came_up_are_non_finite(read, missing, time, count):
    values = [",".join([missing] * 3)] * count + VALUES[count:]
    lines = [f"{time.format(0.02 * i)},{row}" for i, row in enumerate(values)]
    result = read([TIMED[0], *lines])
    assert_whole(result, np.r_[np.full((count, 3), np.nan), ROWS[count:]])
    assert kinds(result[2]) == ["non_finite"] * 3


def test_ditto_marks_on_rows_without_a_number(read):
    lines = [f'10:00:{i:02},None,None,None,"' for i in range(10)]
    lines += [f"10:01:00,{row},ok" for row in VALUES]
    assert_whole(read([f"{TIMED[0]},note", *lines]), np.r_[np.full((10, 3), np.nan), ROWS])


def test_missing_values_at_the_top_of_a_log_without_a_header(read):
    expected = np.r_[np.full((2, 3), np.nan), ROWS]
    assert_whole(read(["None,None,None", "0.5,None,None", *VALUES]), expected)


def with_lists(form, header="time,obs"):
    return [header, *(f"{i / 50}," + form.format(*row) for i, row in enumerate(ROWS))]


def with_row_names(name, header=HEADER, lines=VALUES):
    return [header, *(f"{name.format(i)},{row}" for i, row in enumerate(lines, 1))]


TEXT = "\n".join(TIMED)
FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in two parts": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "gzip of UTF-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "UTF-16 without a mark": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
    "Windows-1252": TEXT.replace("time", "time (\N{MICRO SIGN}s)").encode("cp1252"),
    "R's write.csv": with_row_names('"{}"', f'"",{HEADER}'),
    "R's write.table": with_row_names('"{}"'),
    "R with spaces": [line.replace(",", " ") for line in with_row_names('"{}"')],
    "R without quotes": with_row_names("{}"),
    "R with times": with_row_names("{}", TIMED[0], TIMED[1:]),
    "R with named rows": with_row_names('"run{}"'),
    "a list": with_lists('"[{}, {}, {}]"'),
    "a list without quotes": with_lists("[{}, {}, {}]"),
    "a NumPy array": with_lists("[{} {}  {}]"),
    "a wrapped NumPy array": with_lists('"[{}\n {}\n {}]"'),
    "NumPy's scalars": with_lists('"[np.float32({}), np.float32({}), np.float32({})]"'),
    "a tensor": with_lists("\"tensor([[{}, {}, {}]], device='cuda:0')\""),
    "ROS's array": with_lists("\"array('d', [{}, {}, {}])\""),
    "a tuple for a term": with_lists('"({}, {})",{}', "time,joint,speed"),
    "semicolons in a cell": with_lists("{};{};{}"),
    "spaces in a cell": with_lists("{} {} {}"),
    "printed lists": [str(row.tolist()) for row in ROWS],
    "commas and tabs": [line.replace(",", ",\t") for line in TIMED],
    "bars": [line.replace(",", " | ") for line in TIMED],
    "spaces and decimal commas": [TIMED[0].replace(",", " ")]
    + [line.replace(",", " ").replace(".", ",") for line in TIMED[1:]],
    "a line break in a name": [TIMED[0].replace("speed", '"speed\n(m/s)"'), *TIMED[1:]],
    "a note on some rows": [f"{TIMED[0]},note", f"{TIMED[1]},start", *TIMED[2:]],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_programs_write_it_reads_like_the_clean_one(read, form):
    assert_whole(read(FORMS[form]))


def test_twelve_thousand_columns(read):
    names = ",".join(f"pixel{i}" for i in range(12_000))
    lines = [f"{'0.123456789,' * 12_000}{row}" for row in VALUES[:7]]
    assert_whole(read([f"{names},{HEADER}", *lines]), ROWS[:7])


@pytest.mark.parametrize(
    ("at", "line", "reason", "could_be_data"),
    [
        (0, "Run 7, at 50 Hz", "above the header", False),
        (0, "0.5,1,2,3", "numbers above the header", True),
        (1, "s,rad,rad,m/s", "text before or after the rows", False),
        (1, "---,---,---,---", "text before or after the rows", False),
        (100, "[WARN] motor 3 is hot", "a log message", False),
        (100, "[WARN] hot,,,", "a log message", False),
        (100, '12:00:01 ERROR: lost "imu, retrying', "a log message", False),
        (100, "# paused", "a comment", False),
        (100, "# 2.00,1,2,3", "a row that is commented out", True),
        (100, "#2.00,1,2,3", "a row that is commented out", True),
        (100, "", "empty", False),
        (100, ",,,", "empty", False),
        (100, TIMED[0].upper(), "the header again", False),
        (100, "2.00,ERR,ERR,ERR", "not a row of numbers", True),
        (100, "sensor timeout", "not a row of numbers", True),
        (100, "\0\0\0\0", "not a row of numbers", True),
        (100, "Subtotal,1,2,3", "a total", False),
        (201, "Max,1,2,3", "a total", False),
        (201, "Exported by LabVIEW,,,", "text before or after the rows", False),
        (201, "4.00,0.5,1", "cut off", True),
        (201, "4.00,0.5,1,2e", "cut off", True),
        (201, "4.0", "cut off", True),
    ],
)
def test_a_line_that_is_left_out_is_reported(read, at, line, reason, could_be_data):
    rows, _, report = read([*TIMED[:at], line, *TIMED[at:]])
    np.testing.assert_allclose(rows, ROWS, rtol=1e-6)
    entry = {"reason": reason, "could_be_data": could_be_data, "count": 1, "lines": [at + 1]}
    assert report["left_out"] == [entry]
    assert kinds(report) == ["left_out"] * could_be_data


@pytest.mark.parametrize(
    ("lines", "line", "reason"),
    [
        ([HEADER, *VALUES[:9], ",,", *VALUES[9:]], 11, "may be a row of missing values"),
        ([*with_row_names("idle", f"mode,{HEADER}"), "Mean,1,2,3"], 202, "taken for a total"),
        ([HEADER, ",,", *VALUES], 2, "may be a row of missing values"),
        ([*TIMED[:9], "max,1,2,3", *TIMED[9:]], 10, "taken for a total"),
        ([HEADER, *VALUES[:9], "max,2,3", *VALUES[9:]], 11, "taken for a total"),
        (["0,1,2", *VALUES], 1, "taken for the columns' numbers"),
    ],
)
def test_a_line_that_can_be_read_two_ways_is_a_finding(read, lines, line, reason):
    rows, reasons, report = read(lines)
    assert (len(rows), list(reasons), kinds(report)) == (200, [line], ["left_out"])
    assert reason in reasons[line]


def test_zeros_from_a_power_cut_are_a_finding(read):
    rows, reasons, report = read([*TIMED[:101], "\0" * 4096 + TIMED[101], *TIMED[102:]])
    assert (len(rows), list(reasons), kinds(report)) == (200, [102], ["left_out"])


def test_a_logger_that_starts_again_may_have_cut_its_last_row(read):
    rows, reasons, _ = read([*TIMED[:101], "2.00,0.5,1", TIMED[0], *TIMED[101:]])
    assert (len(rows), reasons) == (200, {102: "cut off", 103: "the header again"})


def npz(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (kind, shape) in members.items():
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": kind, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                member.write(bytes(1000))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([*TIMED[:9], "time,speed,joint.knee,joint.hip", *TIMED[9:]], "line 10 is a header with"),
        ([*TIMED[:9], "# time,speed,joint.knee,joint.hip", *TIMED[9:]], "line 10 is a header"),
        (
            [f"{HEADER},reward", *(f"{v},1" for v in VALUES[:9]), "1,2,3", "1,2,3,4"],
            "line 11 has 3",
        ),
        ([f"cycle,{HEADER}", *(f"{i},{v},9" for i, v in enumerate(VALUES, 1))], "line 2 has 5"),
        ([*with_lists("[{} {} {}]")[:9], "1,[1 2]", "2,[1 2 3]"], "line 10.*2 values instead of 3"),
        (with_lists("[{} ... {}]"), "Name them"),
        ([f'{{"obs": [{row}], "t": 1}}' for row in VALUES], "Name them|no rows"),
        (FORMS["gzip"][:-99], "truncated or damaged"),
        (TEXT.replace("hip", "h\xfcfte").encode("cp1252"), "save it as UTF-8"),
        (["1," * 100_001], "limit of 100000 columns"),
        (npz(obs=("<f8", (9, 3)), names=("<U100000000", (3,))), "'names' is larger than the limit"),
        (npz(a=([("obs", "<f8", (3,)), ("text", "|S999999999")], (9,))), "a row is larger than"),
        (npz(**{f"a{i}": ("<f8", (9, 99_999)) for i in range(999)}), "limit of 300000 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_or_is_too_large_is_refused(read, content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


@pytest.mark.parametrize(
    "name", ["(" + "a" * 100_000, "[" * 100_000, "a." * 50_000, "a" + " " * 100_000 + "b"], ids=len
)
def test_a_very_long_name_is_only_another_column(read, name):
    assert_whole(read(with_row_names("{}", f"{name},{HEADER}")))


def test_a_last_observation_without_an_action_is_reported(read):
    np.savez(file := io.BytesIO(), obs=ROWS, actions=ROWS[:-1])
    rows, reasons, _ = read(file.getvalue())
    assert (len(rows), list(reasons)) == (199, [200])


def test_memory_stays_flat_however_many_lines_are_left_out(policy, tmp_path):
    peaks = []
    for count in (15_000, 45_000):
        (log := tmp_path / "log.csv").write_text("\n".join(TIMED) + "\n" * (count + 1))
        tracemalloc.start()
        assert replay(policy, log)["left_out"][0]["count"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


NOISE = ["", "# note", "[WARN] hot", "lost the link", TIMED[0] + ",note"]


@settings(max_examples=60)
@given(
    st.lists(st.text('ab "\n,;|#[]', max_size=8), min_size=12, max_size=12),
    st.dictionaries(st.integers(1, 11), st.sampled_from(NOISE), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(read, notes, noise, delimiter, quoting):
    file, expected = io.StringIO(), set()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
    writer.writerow([*TIMED[0].split(","), "note"])
    for i, note in enumerate(notes):
        if i in noise:
            expected.add(file.getvalue().count("\n") + 1)
            file.write(noise[i].replace(",", delimiter) + "\n")
        writer.writerow([*TIMED[i + 1].split(","), note])
    rows, reasons, _ = read(file.getvalue().encode())
    np.testing.assert_allclose(rows, ROWS[:12], rtol=1e-6)
    assert set(reasons) == expected


def test_strict_fails_only_on_a_line_that_could_have_been_data(command, policy, tmp_path):
    (tmp_path / "good.csv").write_text("\n".join(["Run 7", *TIMED[:9], "[WARN] hot", *TIMED[9:]]))
    status, out, _ = command("replay", policy.path, "good.csv", "--strict")
    assert status == 0
    assert "Left out line 1: above the header.\nLeft out line 11: a log message." in out

    (tmp_path / "bad.csv").write_text("\n".join([*TIMED[:9], "ERR", "ERR", *TIMED[9:]]))
    status, out, _ = command("replay", policy.path, "bad.csv", "--strict")
    assert (status, "log: left-out: lines 10-11: not a row of numbers" in out) == (1, True)
    arguments = "good.csv", "--reference", "bad.csv", "--strict", "--json"
    status, out, _ = command("replay", policy.path, *arguments)
    assert (status, json.loads(out)["reference_left_out"][0]["lines"]) == (1, [10, 11])


@pytest.mark.filterwarnings("ignore:left out records")
@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (range(3), "3 steps are missing: 0 to 2"),
        (range(10, 15), "5 steps are missing: 10 to 14"),
        (range(25, 30), "5 steps are missing: 25 to 29"),
        (range(30), "30 steps are missing: 0 to 29"),
    ],
)
def test_a_gap_in_a_recording_is_a_finding(command, policy, tmp_path, lost, words):
    def recorded(count):
        runner, path = Runner(policy, record_steps=64), tmp_path / f"{count}.td3rec"
        with Recorder(runner, path):
            for row in ROWS[:count]:
                runner.step(row)
        return path.read_bytes()

    data, size = recorded(30), len(recorded(2)) - len(recorded(1))
    start = len(data) - 30 * size
    kept = data[: start + lost.start * size] + data[start + lost.stop * size :]
    (tmp_path / "gap.td3rec").write_bytes(kept)
    status, out, _ = command("replay", policy.path, "gap.td3rec", "--strict", "--plot", "p.svg")
    assert (status, f"recording: dropped: {words}" in out) == (1, True), out
