"""The deploy.yaml of unitree_rl_lab, and of unitree_rl_mjlab, which has more keys."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._importers.vendors.translation import (
    LAST_ACTION,
    OPEN,
    TRACKS_A_MOTION,
    Row,
    Translation,
    before_scale,
    guarding_wheels,
    sensor,
    uniform,
)
from td3_train._importers.vendors.unitree_joints import motor_names
from td3_train._importers.vendors.yaml_file import (
    LONGEST,
    Indices,
    Numbers,
    Pair,
    Positive,
    VendorTable,
)
from td3_train._spec.schema import Length, expect_distinct

_ACTION_KINDS = {"JointPositionAction": "joint_position", "JointVelocityAction": "joint_velocity"}
# Each term, with the one parameter that it may have.
_TERMS = {
    **dict.fromkeys(("base_ang_vel", "projected_gravity", "last_action"), ""),
    **dict.fromkeys(("joint_pos", "joint_pos_rel", "joint_vel_rel"), "asset_cfg"),
    **dict.fromkeys(("velocity_commands", "keyboard_velocity_commands"), "command_name"),
    **dict.fromkeys(("motion_command", "motion_anchor_ori_b"), "command_name"),
    **dict.fromkeys(("gait_phase", "gait_phase_my"), "period"),
}
_FLAGS = ("scale_first", "use_gym_history")
# Under a shorter command, gait_phase_my reads zero.
_STANDING = 0.1


class _Ranges(VendorTable):
    lin_vel_x: Pair
    lin_vel_y: Pair
    ang_vel_z: Pair
    heading: Any = None  # training makes a yaw rate of it


class _Velocity(VendorTable):
    ranges: _Ranges


class _Commands(VendorTable):
    base_velocity: _Velocity | None = None


class _Action(VendorTable):
    scale: Numbers | None
    offset: Numbers | None
    clip: Annotated[list[Pair], LONGEST] | None = None
    joint_ids: Indices | None = None
    joint_names: Any = None  # patterns, of which joint_ids is the result


class _Asset(VendorTable):
    """Isaac Lab dumps a whole SceneEntityCfg, and has resolved it into joint_ids."""

    model_config = ConfigDict(extra="ignore")
    joint_ids: Indices | None = None


class _Parameters(VendorTable):
    asset_cfg: _Asset = _Asset()
    period: Positive | None = None
    command_name: Any = None


class _Term(VendorTable):
    scale: Numbers | None
    params: _Parameters | None = None
    clip: Pair | None = None
    history_length: Length = 1


class _Config(VendorTable):
    joint_ids_map: Annotated[Indices, Field(min_length=1)]
    step_dt: Positive
    stiffness: Numbers
    damping: Numbers
    default_joint_pos: Numbers
    commands: _Commands | None = None
    actions: Annotated[dict[str, _Action], Field(min_length=1, max_length=2)]
    observations: Annotated[dict[str, Any], Field(min_length=1, max_length=32)]


def recognises(config: Row) -> bool:
    return not {"joint_ids_map", "step_dt"}.isdisjoint(map(str.lower, config))


class _Reader:
    """A joint is its place in joint_ids_map, which is the order that training had."""

    def __init__(self, config: _Config, model: Any) -> None:
        self._config, self._motors = config, config.joint_ids_map
        config.expect_lengths(len(self._motors), "default_joint_pos")
        config.expect_lengths(len(config.stiffness), "damping")
        expect_distinct([str(motor) for motor in self._motors], "in joint_ids_map, the motor")
        names, question = motor_names(model, self._motors)
        self._names = [names[motor] for motor in self._motors]
        self.result = Translation("Unitree", {}, question=question)
        self._driven: list[int] = []
        self._is_by_frame = self._clips_slow_commands = False

    def _joints(self, ids: list[int] | None, place: str) -> list[int]:
        if max(ids or [0]) >= len(self._motors):
            raise UsageError(f"{place} has a joint_ids past the {len(self._motors)} joints")
        return ids or list(range(len(self._motors)))

    def _gains(self, joints: list[int]) -> Row:
        config, places = self._config, self._motors
        if len(config.stiffness) <= max(places):  # too short to be by motor, as the G1's of 23
            config.expect_lengths(len(places), "stiffness")
            if places != sorted(places):
                raise UsageError(
                    f"stiffness and damping have {len(places)} entries, too few for motor "
                    f"{max(places)}, so their order is not known. Give one for each motor number"
                )
            places = list(range(len(places)))
        gains = {"stiffness": config.stiffness, "damping": config.damping}
        return {name: uniform(each[places[i]] for i in joints) for name, each in gains.items()}

    def _action(self) -> Row:
        pose = self._config.default_joint_pos
        lists: dict[str, list[Any]] = {k: [] for k in ("kind", "scale", "offset", "clip", "safe")}
        for name, term in self._config.actions.items():
            if not (kind := _ACTION_KINDS.get(name)):
                raise UsageError(f"the action {name!r} is none of {listing(_ACTION_KINDS)}")
            joints = self._joints(term.joint_ids, name)
            term.expect_lengths(count := len(joints), "scale", "offset", "clip", place=f"{name}.")
            if kind == "joint_velocity" and self._gains(joints)["stiffness"] != 0:
                raise UsageError(f"{name}'s joints have a stiffness, but no target position")
            clips = term.clip or [OPEN] * count
            rests = [pose[i] * (kind == "joint_position") for i in joints]
            self._driven += joints
            lists["kind"] += [kind] * count
            lists["scale"] += term.scale or [1] * count
            lists["offset"] += term.offset or [0] * count
            lists["clip"] += clips
            lists["safe"] += [_within(rest, clip) for rest, clip in zip(rests, clips, strict=True)]
        if self._driven != list(range(len(self._driven))):
            self.result.notes.append(
                "Each action drives the joint that its joint_ids names, as in training. The "
                "vendor's own loop sends them in the order of joint_ids_map instead"
            )
        action = {"names": [self._names[i] for i in self._driven], "offset": lists["offset"]}
        action |= {"kind": uniform(lists["kind"]), "scale": uniform(lists["scale"])}
        if set(lists["clip"]) != {OPEN}:
            action["low"], action["high"] = map(uniform, zip(*lists["clip"], strict=True))
        if lists["safe"] != lists["offset"]:
            action["safe"] = lists["safe"]
        return action | {"extras": self._gains(self._driven)}

    def _hold(self) -> Row:
        if not (idle := [i for i in range(len(self._motors)) if i not in self._driven]):
            return {}
        self.result.notes.append("The joints without an action are held in the default pose")
        names, pose = [self._names[i] for i in idle], self._config.default_joint_pos
        target = [pose[i] for i in idle]
        return {"hold": {"names": names, "target": target, "extras": self._gains(idle)}}

    def _command_ranges(self) -> list[Pair]:
        if not (velocity := self._config.commands and self._config.commands.base_velocity):
            raise UsageError("commands.base_velocity is missing, and a term needs its ranges")
        return [velocity.ranges.lin_vel_x, velocity.ranges.lin_vel_y, velocity.ranges.ang_vel_z]

    def _clock(self, name: str, period: float | None, length: int) -> Row:
        """The vendor's clock ticks before each step, and once at a reset to fill its history."""
        if period is None:
            raise UsageError(f"{name}.params.period is missing")
        step = self._config.step_dt
        row: Row = {"name": "clock", "source": "gait_phase", "period": period, "start": 2 * step}
        if length > 1:
            row["fill"] = [wave(2 * math.pi * step / period) for wave in (math.sin, math.cos)]
        if name == "gait_phase_my":
            return row | {"min_command": _STANDING}
        self.result.notes.append(
            "The clock also runs while the robot stands. In some later versions of the vendor's "
            "gait_phase it reads zero then: for those, add min_command = 0.1 to it in the spec"
        )
        return row

    def _source(self, name: str, term: _Term) -> tuple[Row, int]:
        """Our term before its clip and scale, and its size."""
        parameters = term.params or _Parameters()
        for key in sorted(parameters.model_fields_set - {_TERMS[name], "command_name"}):
            if key != "asset_cfg" or parameters.asset_cfg.joint_ids:
                raise UsageError(f"{name} has the parameter {key}, which the vendor's has not")
        if _TERMS[name] == "asset_cfg":
            joints = self._joints(parameters.asset_cfg.joint_ids, name)
            row = sensor("joint_velocity" if name == "joint_vel_rel" else "joint_position")
            row |= {} if joints == self._driven else {"names": [self._names[i] for i in joints]}
            if name == "joint_pos_rel":
                pose = [self._config.default_joint_pos[i] for i in joints]
                is_same = joints == self._driven and pose == self.result.table["action"]["offset"]
                row["offset"] = "action" if is_same else pose
            return row, len(joints)
        if _TERMS[name] == "period":
            return self._clock(name, parameters.period, term.history_length), 2
        if name == "last_action":
            return dict(LAST_ACTION), len(self._driven)
        if name.startswith("motion_"):
            self.result.notes += [TRACKS_A_MOTION] * (TRACKS_A_MOTION not in self.result.notes)
            size = 2 * len(self._motors) if name == "motion_command" else 6
            return {"name": name, "size": size}, size
        kinds = {"base_ang_vel": "angular_velocity", "projected_gravity": "gravity"}
        return sensor(kinds.get(name, "velocity_command")), 3

    def _term(self, name: str, table: Any, scales_first: bool) -> Row:
        if name not in _TERMS:
            raise UsageError(
                f"the term {name!r} is none that the vendor's deploy code has, so td3 cannot know "
                f"what it holds.{did_you_mean(name, _TERMS)} Write a spec in TOML for this policy"
            )
        term = _Term.of(table, f"observations.{name}")
        row, size = self._source(name, term)
        term.expect_lengths(size, "scale", place=f"{name}.")
        scales, clip = term.scale or [1] * size, term.clip or OPEN
        clips = before_scale(clip, scales) if scales_first else [clip] * size
        if name == "velocity_commands":
            row["range"] = [list(each) for each in self._command_ranges()]
            pairs = list(zip(row["range"], clips, strict=True))
            self._clips_slow_commands |= any(
                then[0] > max(low, -_STANDING) or then[1] < min(high, _STANDING)
                for (low, high), then in pairs
            )
            clips = [(_within(low, then), _within(high, then)) for (low, high), then in pairs]
        row |= {} if set(clips) == {OPEN} else {"clip": uniform(clips)}
        return row | {"scale": uniform(scales), "history": term.history_length}

    def _group(self, tables: Any, name: str | None) -> Iterator[Row]:
        if not isinstance(tables, dict):
            raise UsageError(f"observations.{name} is no table of terms")
        scales_first = False
        for key, table in tables.items():
            if key not in _FLAGS:
                yield self._term(key, table, scales_first) | ({"input": name} if name else {})
            elif not isinstance(table, bool):
                raise UsageError(f"{key} is neither true nor false")
            elif key == "scale_first":  # of the terms below it
                scales_first = table
            else:
                self._is_by_frame = table

    def _terms(self) -> list[Row]:
        """For a network with several inputs, each has a group of terms, and they may share some."""
        tables = self._config.observations
        is_flat = any(
            key in _TERMS or key in _FLAGS or (isinstance(table, dict) and "scale" in table)
            for key, table in tables.items()
        )
        groups: dict[Any, Any] = {None: tables} if is_flat else tables
        rows = [row for name, group in groups.items() for row in self._group(group, name)]
        if any("min_command" in row for row in rows) and self._clips_slow_commands:
            raise UsageError(
                f"a command is clipped below {_STANDING}, which gait_phase_my does not see in the "
                "vendor's code and would here. Narrow the ranges under commands instead"
            )
        firsts: dict[str, Row] = {}
        for number, row in enumerate(rows):
            if (first := firsts.setdefault(row["name"], row)) is row:
                continue
            if row.get("source") == "gait_phase":
                raise UsageError("it has two clocks, which in the vendor's code wind each other")
            if "source" not in row and row.get("names") == first.get("names"):
                row["source"] = f"term:{first['name']}"
                for key in ("names", "kind", "range"):
                    row.pop(key, None)
            row["name"] += f"_{number}"
        return rows

    def _history(self, rows: list[Row]) -> Row:
        lengths = {(row.get("input"), row["history"]) for row in rows}
        if self._is_by_frame and len(lengths) > len(dict(lengths)):
            raise UsageError("with use_gym_history, all terms of a group need one history_length")
        longest = max((length for _, length in lengths), default=1)
        for row in (row for row in rows if row["history"] == longest):
            del row["history"]
        layout = "by_frame" if self._is_by_frame else "by_term"
        history = {"length": longest, "layout": layout, "order": "oldest_first", "fill": "first"}
        return {"history": history} if longest > 1 else {}

    def read(self) -> Translation:
        table = self.result.table
        table |= {"period": self._config.step_dt, "action": self._action()}
        rows = self._terms()
        table |= {**self._hold(), **self._history(rows), "observation": rows}
        guarding_wheels(table)
        return self.result


def _within(value: float, ends: Pair) -> float:
    return min(max(value, ends[0]), ends[1])


def translate(config: Row, _: Path, model: Any) -> Translation:
    return _Reader(_Config.of(config), model).read()
