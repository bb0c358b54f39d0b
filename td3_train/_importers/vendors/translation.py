"""What a reader gives: our spec as a table, and as text for people to read and edit."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from td3_serve._shared.errors import printable

Row = dict[str, Any]
Pair = tuple[float, float]

OPEN = (-math.inf, math.inf)
# Every reader gives the caller's terms these names, so that one control loop serves all vendors.
_TERMS: dict[str, Row] = {
    "angular_velocity": {"name": "base_ang_vel", "names": ["x", "y", "z"]},
    "linear_velocity": {"name": "base_lin_vel", "names": ["x", "y", "z"]},
    "gravity": {"name": "projected_gravity"},
    "velocity_command": {"name": "velocity_command", "names": ["x", "y", "yaw"]},
    "joint_position": {"name": "joint_pos", "names": "action"},
    "joint_velocity": {"name": "joint_vel", "names": "action"},
}
LAST_ACTION: Row = {"name": "last_action", "source": "previous_action"}
TRACKS_A_MOTION = (
    "The caller gives motion_command (the reference's joint positions, then its velocities, in the "
    "policy's order) and motion_anchor_ori_b: the vendor computes them from a motion file"
)
_HINTS = {"gravity": '# To give the IMU\'s orientation instead, add: quaternion = "wxyz"'}
_WIDTH = 100


@dataclass
class Translation:
    vendor: str
    table: Row
    # What the user must know, and the spec cannot show.
    notes: list[str] = field(default_factory=list)
    # What the user must answer in the written spec, before it can be imported.
    question: str | None = None


def sensor(kind: str, **more: Any) -> Row:
    return {**_TERMS[kind], "kind": kind, **more}


def uniform(values: Iterable[Any]) -> Any:
    """One, if all are the same."""
    every = [list(each) if isinstance(each, tuple) else each for each in values]
    return every[0] if every and every.count(every[0]) == len(every) else every


def before_scale(clip: Pair, scales: Sequence[float]) -> list[Pair]:
    """Our clip comes before the scale. These give the same as `clip` after it."""
    ends = [sorted(end / scale for end in clip) if scale else OPEN for scale in scales]
    return [(low, high) for low, high in ends]


def guarding_wheels(table: Row) -> None:
    """With wheels a policy is not `legged`, and would not get what a fall needs by default."""
    if "joint_velocity" in table["action"]["kind"]:
        table["action"]["safe_extras"] = {"stiffness": 0}
        for term in table["observation"]:
            term |= {"max_tilt": 1.0} if term.get("kind") == "gravity" else {}


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").rstrip("\n")


def _lines(table: Row, prefix: str = "") -> list[str]:
    """Not by tomli_w, which gives each number of a list a line."""
    lines = []
    for key, value in table.items():
        if isinstance(value, dict):
            lines += _lines(value, f"{prefix}{key}.")
        elif len(line := f"{prefix}{key} = {_value(value)}") <= _WIDTH or isinstance(value, str):
            lines.append(line)
        else:
            rows = [" "]
            for item in map(_value, value):
                rows += [" "] * (len(rows[-1]) + len(item) + 2 > _WIDTH)
                rows[-1] += f" {item},"
            lines += [f"{prefix}{key} = [", *rows, "]"]
    return lines


def spec_text(table: Row, notes: Iterable[str]) -> str:
    wrapped = (textwrap.wrap(f"{printable(note)}.", _WIDTH - 2) for note in notes)
    lines = [f"# {line}" for note in wrapped for line in note]
    lines.append(f"period = {table['period']}")
    for name in (name for name in ("action", "hold", "history") if name in table):
        lines += ["", f"[{name}]", *_lines(table[name])]
    for term in table["observation"]:
        shown = {key: value for key, value in term.items() if (key, value) != ("scale", 1)}
        lines += ["", "[[observation]]", *_lines(shown)]
        lines += [_HINTS[kind]] if (kind := term.get("kind")) in _HINTS else []
    return "\n".join(lines) + "\n"
