"""Each workload's time a request: against each peer, and against the floor."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median

from benchmarks import machine, zoo
from benchmarks.engines import ENGINES, Mindrt, Narrow
from benchmarks.processes import Remote, isolated, take_turns
from benchmarks.section import Settings, Table
from benchmarks.workloads import HELD_OUT, WORKLOADS, Turn, Workload, play

TITLE = "Latency on the CPU"
EVERY_WORKLOAD = WORKLOADS | HELD_OUT
EXACT = "exact"
"""A peer that runs mindrt's own file for its answers, where the timed peers run one that has errors of its own."""
PEERS_THAT_FAIL = {"wespeaker-features": ("openvino",)}
"""By model. OpenVINO crashes while it compiles this one."""


def player(
    engine: str, path: Path, threads: int, narrow: Narrow | None = None, skip_padding: str | None = None
) -> Callable[[str, int], Turn]:
    run = Mindrt(path, threads, narrow, skip_padding) if engine == "mindrt" else ENGINES[engine](path, threads, narrow)
    return lambda name, seed: play(EVERY_WORKLOAD[name], run, seed)


def contest(players: Mapping[str, Remote], name: str, quick: bool) -> dict[str, list[Turn]]:
    """Each player's turns at a workload, less the first, which warms it up."""
    turns = take_turns({key: partial(remote, name) for key, remote in players.items()}, 3 if quick else 6)
    return {key: played[1:] for key, played in turns.items()}


def milliseconds(turns: list[Turn]) -> float:
    return 1e3 * median(seconds for turn in turns for seconds in turn.seconds)


def measure(settings: Settings) -> Iterator[Table]:
    names = settings.chosen(WORKLOADS if settings.quick and not settings.names else EVERY_WORKLOAD)
    if not names:
        return
    peak, bandwidth = isolated(machine.limits, settings.threads)
    engines = ("mindrt", *settings.peers)
    ratios = [f"Ratio to {peer}" for peer in settings.peers]
    table = Table(
        TITLE,
        ["Workload", *(f"{engine} (ms)" for engine in engines), *ratios, "Target", "Share of floor", "Error"],
        note=f"The floor is from {peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s, measured in the same run. "
        f"The error is against {settings.peers[0]}.",
    )
    for (*models, narrow, skip_padding), group in groupby(names, loaded_for):
        own_file, peers_file = map(zoo.path, models)
        peers = [peer for peer in settings.peers if peer not in PEERS_THAT_FAIL.get(models[1], ())]
        if not peers:
            continue
        files = {"mindrt": own_file, **dict.fromkeys(peers, peers_file)}
        with ExitStack() as stack:
            players = {
                engine: stack.enter_context(Remote(player, engine, file, settings.threads, narrow, skip_padding))
                for engine, file in files.items()
            }
            if own_file != peers_file:
                players[EXACT] = stack.enter_context(Remote(player, settings.peers[0], own_file, settings.threads))
            for name in group:
                print(f"timing {name}", file=sys.stderr)
                add_row(table, name, contest(players, name, settings.quick), settings.peers, peak, bandwidth)
    yield table


def loaded_for(name: str) -> tuple[str, str, Narrow | None, str | None]:
    """Neighbouring workloads that agree in this share their players."""
    workload = EVERY_WORKLOAD[name]
    return workload.model, workload.peers_model, workload.narrow, workload.skip_padding


def target_of(workload: Workload) -> float:
    from mindrt_cpu.runtime.host import host_target

    return workload.target if host_target().dot_dtype else workload.target_without_dots or workload.target


def add_row(
    table: Table, name: str, turns: dict[str, list[Turn]], peers: Sequence[str], peak: float, bandwidth: float
) -> None:
    workload = EVERY_WORKLOAD[name]
    own_turns, *peers_turns = (played for engine, played in turns.items() if engine != EXACT)
    reference = turns.get(EXACT, peers_turns[0])
    own = milliseconds(own_turns)
    times = [milliseconds(turns[peer]) if peer in turns else None for peer in peers]
    operations = median(count for turn in own_turns for count in turn.operations)
    floor = 1e3 * max(operations / peak, workload.weight_bytes / bandwidth)
    error = max(zoo.error(ours.answer, theirs.answer) for ours, theirs in zip(own_turns, reference, strict=True))
    if error > (workload.tolerance or zoo.MODELS[workload.peers_model].tolerance):
        table.faults.append(f"{name} differs from its peer by {error:.2g}.")
    share = f"{floor / own:.0%}" if floor else None
    table.rows.append([name, own, *times, *(time and time / own for time in times), target_of(workload), share, error])
