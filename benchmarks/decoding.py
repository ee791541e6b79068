"""A decoder's step after a short and a long past, with its cache in a state and with the cache fed back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks import zoo
from benchmarks.engines import ENGINES, Mindrt, Run
from benchmarks.processes import Remote, take_turns
from benchmarks.section import Settings, Table
from benchmarks.zoo import Feeds

TITLE = "Decoding with state"
PASTS = {"decode-64": 64, "decode-2048": 2048}
MOST_SLOWDOWN = 1.5
WITH_STATE = "mindrt with state"
CACHES = dict(zip(zoo.cache_names("past_key_values"), zoo.cache_names("present"), strict=True))

Step = Callable[[Feeds], np.ndarray]
Turn = tuple[list[float], list[int]]
"""Each step's seconds, and the token that it chose."""


def feeding_back(run: Run, caches: Feeds) -> Step:
    def step(feeds: Feeds) -> np.ndarray:
        logits, *presents = run({**feeds, **caches})
        caches.update(zip(CACHES, presents, strict=True))
        return logits

    return step


def with_state(run: Mindrt, caches: Feeds) -> Step:
    state = run.model.new_state(CACHES, initial=caches)
    return lambda feeds: run.model.run(feeds, state=state)["logits"]


def player(engine: str, path: Path, threads: int, steps: int) -> Callable[[str, int, int], Turn]:
    run = ENGINES[engine](path, threads)

    def play(name: str, past: int, seed: int) -> Turn:
        first = zoo.feeds("smollm2", 1, 1, past, seed=seed)
        step = (with_state if name == WITH_STATE else feeding_back)(run, {name: first[name] for name in CACHES})
        seconds = []
        tokens = [first["input_ids"].item()]
        for position in range(past, past + steps):
            feeds = {
                "input_ids": np.array([tokens[-1:]]),
                "attention_mask": np.ones((1, position + 1), np.int64),
                "position_ids": np.array([[position]]),
            }
            start = perf_counter()
            logits = step(feeds)
            seconds.append(perf_counter() - start)
            tokens.append(int(logits.argmax()))
        return seconds, tokens

    return play


def measure(settings: Settings) -> Iterator[Table]:
    names = [WITH_STATE, "mindrt", *settings.peers]
    table = Table(
        TITLE,
        ["Workload", *(f"{name} (ms)" for name in names), "With state, over the step from 64", "Target, at most"],
        note="SmolLM2-135M in float32, choosing the likeliest token at each step. All must choose the same.",
    )
    steps = 12 if settings.quick else 32
    with ExitStack() as stack:
        remotes = {
            engine: stack.enter_context(Remote(player, engine, zoo.path("smollm2"), settings.threads, steps))
            for engine in names[1:]
        }
        remotes[WITH_STATE] = remotes["mindrt"]
        players = {
            (workload, name): partial(remotes[name], name, past) for workload, past in PASTS.items() for name in names
        }
        turns = take_turns(players, 2 if settings.quick else 5)
    times = {key: 1e3 * median(each for seconds, _ in played[1:] for each in seconds) for key, played in turns.items()}
    for workload, past in PASTS.items():
        slowdown = times[workload, WITH_STATE] / times["decode-64", WITH_STATE]
        against_short = [slowdown, MOST_SLOWDOWN] if past > PASTS["decode-64"] else [None, None]
        table.rows.append([workload, *(times[workload, name] for name in names), *against_short])
        own, *others = ([tokens for _, tokens in turns[workload, name]] for name in names)
        if any(tokens != own for tokens in others):
            table.faults.append(f"{workload} chooses other tokens with a state.")
    yield table
