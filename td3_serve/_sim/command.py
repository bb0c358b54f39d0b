"""`td3 sim`, from its arguments to its report."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mujoco
import numpy as np

from td3_serve import Policy, Recorder, Runner
from td3_serve._runtime.tolerances import Tolerances
from td3_serve._shared.errors import RecordingError, UsageError
from td3_serve._shared.files import replacing
from td3_serve._shared.outputs import Output
from td3_serve._sim.film import filming
from td3_serve._sim.rehearsal import PUSH_SECONDS, Rehearsal, Scenario, Watcher
from td3_serve._sim.report import Report, command_cuts, takes_command
from td3_serve._sim.robot import Robot

_SECONDS = 20
_RING_STEPS = 8192
_OLDEST_MUJOCO = 4_002_000


def _check_recording(path: Path, force: bool) -> None:
    """One from a rehearsal looks like one from a robot, so neither is replaced unasked."""
    target = Path(os.path.realpath(path))
    if {path.suffix, target.suffix} != {".td3rec"} or (target.exists() and not target.is_file()):
        raise UsageError(f"a recording must be a file whose name ends in .td3rec, unlike {path}")
    if target.exists() and not force:
        raise UsageError(f"that would overwrite {path}. Choose another name, or give --force")


@contextmanager
def _recording(runner: Runner, path: Path, force: bool) -> Iterator[None]:
    with replacing(Path(os.path.realpath(path))) as partial:
        partial.unlink()  # a recorder makes its own file
        with Recorder(runner, partial) as recorder:
            yield
        if recorder.dropped:
            raise RecordingError(f"{path} was not written: the disk fell behind the simulation")
        _check_recording(path, force)


def _plan(
    seconds: float | None, view: bool, push: float, delay: float, seed: int | None
) -> Scenario:
    if seconds is not None and not 0 < seconds <= 1e6:
        raise UsageError(f"--seconds must be above 0 and at most a million, not {seconds:g}")
    if not 0 <= delay <= 10:
        raise UsageError(f"--delay must be from 0 to 10 seconds, not {delay:g}")
    if not math.isfinite(push):
        raise UsageError(f"--push must be a number of newtons, not {push:g}")
    side = 1 if seed is None else int(np.random.default_rng([seed, 1]).choice([-1, 1]))
    length = seconds or _SECONDS
    return Scenario(math.inf if view and not seconds else length, delay, side * push, length / 2)


def _notes_on(plan: Scenario, delay: float, seconds: float) -> Iterator[str]:
    if plan.push and seconds > plan.push_at:
        side = "left" if plan.push > 0 else "right"
        yield (
            f"Pushed to its {side} with {abs(plan.push):g} N for {PUSH_SECONDS} s, at "
            f"{plan.push_at:g} s"
        )
    if not math.isclose(delay, plan.delay):
        yield f"The delay is {delay:.4g} s, which is a whole number of timesteps"


def simulate(
    policy_path: Path,
    model_path: Path,
    *,
    command: tuple[float, ...] | None,
    seconds: float | None,
    push: float,
    delay: float,
    seed: int | None,
    record: Path | None,
    video: Path | None,
    view: bool,
    tolerances: Tolerances,
    force: bool,
) -> Report:
    if mujoco.mj_version() < _OLDEST_MUJOCO:
        raise UsageError(f"this needs MuJoCo 4.2, not {mujoco.__version__}: pip install -U mujoco")
    plan = _plan(seconds, view, push, delay, seed)
    film = Output(video, "video", inputs=[policy_path, model_path], force=force) if video else None
    if record:
        _check_recording(record, force)
    policy = Policy(policy_path, **tolerances._asdict())
    robot = Robot(model_path, policy.contract, seed, is_drawn=bool(video or view))
    if command and any(command) and not takes_command(policy):
        raise UsageError(
            "--command needs a term of the kind velocity_command, and the policy has none"
        )
    if push and not robot.is_mobile:
        raise UsageError("--push needs a base with a free joint, and this robot's has none")
    robot.command[:] = command or 0
    notes = command_cuts(policy, robot.observe(), robot.command) + robot.notes
    runner = Runner(policy, "hold", record_steps=_RING_STEPS if record else 0)
    rehearsal = Rehearsal(robot, runner, plan)
    with ExitStack() as stack:
        watchers: list[Watcher] = []
        if record:
            stack.enter_context(_recording(runner, record, force))
        if view:
            from td3_serve._sim.viewer import viewing  # it loads GLFW

            watchers.append(stack.enter_context(viewing(robot, takes_command(policy))))
        if film:  # last, since no window opens in a thread that has an EGL context
            watchers.append(stack.enter_context(filming(robot, film)))
        outcome = rehearsal.run(watchers)
    notes += _notes_on(plan, rehearsal.delay_steps * robot.timestep, outcome.seconds)
    return Report(outcome, runner, robot.is_mobile, notes)
