"""The stopwatch of the peers' scripts. Each runs in its own environment, without bdqn_jax."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

SETTINGS: dict[str, Any] = json.loads(sys.argv[1])


def report(work: Callable[[], int]) -> None:
    """Print the units of work done a second. A first call, which may compile, is not timed."""
    work()
    began, done = time.perf_counter(), 0
    while time.perf_counter() - began < SETTINGS["seconds"]:
        done += work()
    print(done / (time.perf_counter() - began))


def curve[T](state: T, train: Callable[[T], T], scores: Callable[[T], Any]) -> None:
    """For ever, train and then print the training seconds so far and each seed's score."""
    seconds = 0.0
    while True:
        began = time.perf_counter()
        state = train(state)
        seconds += time.perf_counter() - began
        print(json.dumps([seconds, [float(score) for score in scores(state)]]), flush=True)
