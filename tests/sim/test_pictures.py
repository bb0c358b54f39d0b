"""`--video` and `--view`. They run in a process of their own, as OpenGL is chosen once."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from td3_serve import read_recording

SIM = [Path(sys.executable).with_name("td3"), "sim", "toy.onnx", "toy.xml"]
UNSET = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM", "XDG_RUNTIME_DIR")
SCREENLESS = {name: value for name, value in os.environ.items() if name not in UNSET}
needs_egl = pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="needs libegl1")


def run(*options, **variables):
    arguments = [*SIM, *map(str, options)]
    return subprocess.run(arguments, env=SCREENLESS | variables, capture_output=True, text=True)


@needs_egl
def test_a_video_follows_a_robot_of_hidden_shapes_and_changes_no_result(puck, command):
    puck()
    model = Path("toy.xml")
    model.write_text(model.read_text().replace('condim="1"', 'condim="1" group="3"'))
    options = "--push", 30, "--seconds", 1.2, "--json"
    filmed = run(*options, "--video", "a.mp4")
    assert (filmed.returncode, filmed.stderr) == (0, "")
    assert filmed.stdout == command(*SIM[1:], *options)[1]
    assert json.loads(filmed.stdout)["distance"] > 1
    facts, *frames = imageio_ffmpeg.read_frames("a.mp4")
    assert (facts["fps"], len(frames)) == (25, 30)
    pictures = [np.frombuffer(frame, np.uint8).reshape(480, 640, 3).astype(int) for frame in frames]
    for picture in (pictures[0], pictures[-1]):
        rows, columns = np.nonzero(picture[..., 0] - picture[..., 2] > 60)  # the robot is orange
        assert len(rows) > 5000
        np.testing.assert_allclose([rows.mean(), columns.mean()], [240, 320], atol=40)
    assert np.ptp([picture[-5, 320, 0] for picture in pictures]) > 15  # the tiles pass by


def test_without_opengl_it_names_the_package_before_it_simulates(puck, tmp_path):
    puck()
    before = set(tmp_path.iterdir())
    # With no driver, EGL has no device. A million seconds would not pass unnoticed.
    options = "--video", "a.mp4", "--record", "a.td3rec", "--seconds", 1e6
    result = run(*options, __EGL_VENDOR_LIBRARY_FILENAMES="")
    assert (result.returncode, "apt install libegl1" in result.stderr) == (2, True)
    assert set(tmp_path.iterdir()) == before


def test_without_a_screen_the_viewer_is_refused(puck):
    puck()
    result = run("--view")
    assert (result.returncode, "use --video" in result.stderr) == (2, True)


@pytest.fixture
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs xvfb and xdotool")
    arguments = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "320x240x24"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield SCREENLESS | {"DISPLAY": f":{server.stdout.readline().strip()}"}
        finally:
            server.terminate()


@needs_egl
def test_a_video_can_be_made_while_the_window_is_open(puck, screen):
    puck()
    result = run("--view", "--video", "a.mp4", "--seconds", 0.12, DISPLAY=screen["DISPLAY"])
    assert (result.returncode, imageio_ffmpeg.count_frames_and_secs("a.mp4")[0]) == (0, 3)


@pytest.mark.filterwarnings("ignore:.*(cut off|missing)")  # the recording is read as it grows
def test_keys_steer_the_robot_until_the_window_is_closed(puck, screen):
    puck()
    arguments = [*SIM, "--view", "--command", "0.5,0,0", "--record", "a.td3rec"]

    def wait_for(command):
        for _ in range(1200):
            assert viewer.poll() is None
            for file in Path().glob(".a.td3rec.*"):
                seen = read_recording(file)["observation"] if file.stat().st_size > 999 else []
                if len(seen) and np.allclose(seen[-1, 9:], command):
                    return
            time.sleep(0.05)
        pytest.fail(f"the command did not become {command}")

    def press(*keys):
        subprocess.run(["xdotool", "mousemove", "160", "120", "key", *keys], env=screen, check=True)

    with subprocess.Popen(arguments, env=screen, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            wait_for([0.5, 0, 0])
            press("Up", "Up", "Down", "Next", "Next", "Next", "Prior", "Left", "Left", "Right")
            wait_for([0.6, -0.2, 0.1])
            press("BackSpace", "space")
            wait_for([0, 0, 0])
            press("ctrl+q")
            out = viewer.communicate(timeout=60)[0]
        finally:
            viewer.kill()
    assert (viewer.returncode, "The command was steered" in out) == (0, True)
    # The viewer's reset would have dropped the robot from where the model has it.
    assert np.abs(read_recording("a.td3rec")["observation"][:, 5]).max() < 0.1
