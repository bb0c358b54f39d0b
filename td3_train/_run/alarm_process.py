"""Wakes a process in which a C call hangs with the GIL, so that none of its threads can run.

It is a program of its own, and imports nothing from td3, so that it starts in milliseconds.
"""

import os
import select
import signal
import socket
import sys


def _await_stop(wakeups: socket.socket, stops: set[int]) -> None:
    """Until the parent's heartbeat begins, or it leaves one of these signals unread."""
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        try:
            if stops.intersection(wakeups.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)):
                return
        except BlockingIOError:
            continue


def main(seconds: float, parent: int, wakeups: int, alarm: int, *stops: int) -> None:
    for number in stops:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    _await_stop(socket.socket(fileno=wakeups), set(stops))
    while os.getppid() == parent:
        if not select.select([sys.stdin], [], [], seconds)[0]:
            os.kill(parent, alarm)
        elif not os.read(sys.stdin.fileno(), 4096):
            return


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:]))
