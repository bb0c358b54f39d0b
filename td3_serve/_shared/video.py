"""Frames as a video file, through ffmpeg."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_serve._shared.own_files import MARK

Frame = NDArray[np.uint8]  # (height, width, 3)

_CODECS = {
    "mp4": "-c:v libx264 -crf 25 -pix_fmt yuv420p",
    "webm": "-c:v libvpx-vp9 -pix_fmt yuv420p",
    "gif": "-c:v gif -pix_fmt rgb8",
}


def _start_ffmpeg(
    path: Path, kind: str, shape: tuple[int, ...], rate: float, messages: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Not by imageio_ffmpeg's writer, which ignores whether ffmpeg has failed."""
    from imageio_ffmpeg import get_ffmpeg_exe

    source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {rate:.2f} -i -"
    even_size = "-vf scale=ceil(iw/2)*2:ceil(ih/2)*2"  # as yuv420p needs
    options = f"-v error -xerror -y {source} {even_size} {_CODECS[kind]} -f {kind}".split()
    command = [get_ffmpeg_exe(), *options, "-metadata", f"comment={MARK}", path.absolute()]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=messages, stderr=messages)


def _stop(ffmpeg: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), ffmpeg:
        ffmpeg.kill()


def _mark_gif(path: Path) -> None:
    """ffmpeg gives a GIF no metadata. A comment block goes before its last byte, the trailer."""
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x21\xfe" + bytes([len(MARK)]) + MARK.encode() + b"\0;")


@contextmanager
def writing_video(output: Output, rate: float) -> Iterator[Callable[[Frame], None]]:
    """Gives a function that adds a frame, of `rate` a second. Frames stream to disk."""
    ffmpeg: subprocess.Popen[bytes] | None = None
    shape: tuple[int, ...] = ()

    def failure() -> UsageError:
        status = ffmpeg.wait() if ffmpeg else 0
        messages.seek(0)
        said = messages.readline().decode(errors="replace").rpartition("] ")[2].strip()
        cause = said or (signal.strsignal(-status) if status < 0 else f"status {status}")
        return UsageError(
            f"{output.path} was not written, since ffmpeg failed ({cause}). Check the disk's "
            "free space"
        )

    def add_frame(frame: Frame) -> None:
        nonlocal ffmpeg, shape
        if ffmpeg is None:
            shape = frame.shape
            ffmpeg = _start_ffmpeg(partial, output.format, shape, rate, messages)
            stack.callback(_stop, ffmpeg)
        if frame.shape != shape:
            raise UsageError(f"the frames change their shape, from {shape} to {frame.shape}")
        assert ffmpeg.stdin
        try:
            ffmpeg.stdin.write(frame.tobytes())
        except BrokenPipeError:
            raise failure() from None

    with ExitStack() as stack:
        partial = stack.enter_context(output.writing())
        messages = stack.enter_context(tempfile.TemporaryFile())
        yield add_frame
        if ffmpeg is None:
            raise UsageError(f"{output.path} was not written, since there was no frame")
        ffmpeg.communicate()
        if ffmpeg.returncode:
            raise failure()
        if output.format == "gif":
            _mark_gif(partial)
