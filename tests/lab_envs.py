"""Envs for runs on Ray, which tell a test where they run, and wait or die at its word."""

import asyncio
import fcntl
import json
import os
import signal
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Witness(gymnasium.Env):
    """It observes its process, its episode and the time in that. Each step earns `pay`.

    It notes each episode's start in `log`. Its step number `wait_at` waits until there is a file
    `go` beside the log. The first two processes to reach `dies_at` are killed.
    """

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, log, pay=1.0, length=10, wait_at=None, dies_at=None, breaks_at=None):
        self.log, self.pay, self.length = Path(log), pay, length
        self.wait_at, self.dies_at, self.breaks_at = wait_at, dies_at, breaks_at
        self.steps = self.episode = 0

    def note(self, event, **facts):
        facts |= {"event": event, "pid": os.getpid(), "file": __file__, "pay": self.pay}
        with locked(self.log) as file:
            file.write(json.dumps(facts) + "\n")

    def is_to_die(self):
        with locked(self.log.with_name("deaths")):
            if is_among_the_first := len(events(self.log, "death")) < 2:
                self.note("death")
        return is_among_the_first

    def observe(self):
        return np.float32([os.getpid() % 1000, self.episode, self.time]) / 1024

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.np_random.integers(2**20), 0
        self.note("reset", seed=seed, threads=os.environ.get("OMP_NUM_THREADS"))
        return self.observe(), {}

    def step(self, action):
        self.steps, self.time = self.steps + 1, self.time + 1
        if self.steps == self.breaks_at or self.pay == "nothing":
            raise RuntimeError("the motor is hot")
        if self.steps == self.wait_at:
            self.note("wait")
            while not self.log.with_name("go").exists():
                time.sleep(0.05)
        if self.steps == self.dies_at and self.is_to_die():
            os.kill(os.getpid(), signal.SIGKILL)
        return self.observe(), self.pay, False, self.time == self.length, {}


class Repeatable(Witness):
    def observe(self):
        return np.float32([0, self.episode / 2**20, self.time])


class Slow(Repeatable):
    """It takes its time until there is a file `go`, and notes how far it has come."""

    def step(self, action):
        if not self.log.with_name("go").exists():
            time.sleep(0.1)
            self.note("step", steps=self.steps + 1)
        return super().step(action)


def unruly(log, run, **options):
    """It treats its process as its own. It pays 1 a step, if no other `run` was in it."""
    # Each remembers the first run that it has seen.
    places = globals(), os.environ, vars(gymnasium), vars(sys)
    pay = 1 + sum(place.setdefault("first_run", run) != run for place in places)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    asyncio.new_event_loop().add_signal_handler(signal.SIGUSR2, print)

    class Unruly(Repeatable):
        def reset(self, **options):
            signal.signal(signal.SIGALRM, lambda *_: None)
            if run == "exits in reset":
                raise SystemExit(3)
            return super().reset(**options)

        def step(self, action):
            if self.steps == 15:
                warnings.warn("the valve sticks", stacklevel=1)
                if run == "exits in step":
                    sys.exit()
            return super().step(action)

    env = Unruly(log, pay=pay, **options)
    env.note("made", run=run)
    if run == "exits in make":
        sys.exit("no licence")
    return env


def witnesses(**options):
    return gymnasium.vector.SyncVectorEnv([lambda: Witness(**options)] * 2)


@contextmanager
def locked(path):
    """Without the lock, a reader can see half of a line that another process is appending."""
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def events(log, kind):
    with locked(log) as file:
        return [event for event in map(json.loads, file) if event["event"] == kind]
