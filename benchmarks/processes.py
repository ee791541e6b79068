"""Keep what is measured in a process of its own, and let such processes take turns."""

import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

PAUSE = 0.25
"""Seconds between turns: long enough for the last engine's threads to stop spinning."""

_resident: Callable[..., object]


class Remote(ProcessPoolExecutor):
    """`build(*arguments)`, made in a fresh process and called there. A context manager."""

    def __init__(self, build: Callable[..., Callable[..., object]], *arguments: object) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(_build, build, arguments).result()

    def __call__(self, *arguments: object) -> object:
        return self.submit(_call, arguments).result()


def _build(build: Callable[..., Callable[..., object]], arguments: tuple[object, ...]) -> None:
    global _resident
    _resident = build(*arguments)


def _call(arguments: tuple[object, ...]) -> object:
    return _resident(*arguments)


def isolated(function: Callable[..., Result], *arguments: object) -> Result:
    """`function(*arguments)`, in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def take_turns(players: Mapping[str, Callable[[int], Result]], turns: int) -> dict[str, list[Result]]:
    """Call each player with 0, then each with 1 and so on, so that a slow spell of the machine falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in players}
    for turn in range(turns):
        for name, play in players.items():
            time.sleep(PAUSE)
            results[name].append(play(turn))
    return results


def peak_megabytes() -> float:
    """This process's most resident memory so far. `getrusage` would count the parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
