"""MiniLM inside a server: under load from many threads, over many requests, idle, and against deadlines and Ctrl-C."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np

import mindrt
from benchmarks import stopping, zoo
from benchmarks.processes import isolated
from benchmarks.section import Settings, Table

CLIENTS = 8
DISTINCT_REQUESTS = 400
"""The clients draw from this many requests, each of which has been answered serially first."""


def measure(settings: Settings) -> Iterator[Table]:
    scale = 20 if settings.quick else 1
    table = Table("Serving MiniLM", ["What", "Figure", "Target"], note="Requests have 1 to 3 rows of 1 to 32 tokens.")
    outcomes = isolated(under_load, settings.threads, 2000 // scale)
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    table.rows.append([f"{CLIENTS} threads x {2000 // scale:,} requests on one Model", summary, "none wrong or lost"])
    if outcomes["wrong"] or outcomes.total() != CLIENTS * (2000 // scale):
        table.faults.append(f"under load: {summary}")
    early, late = isolated(memory_over_time, settings.threads, 1000 // scale, 10_000 // scale)
    growth = f"{late:.0f} MB, {late / early - 1:+.1%}"
    table.rows.append(
        [f"Resident memory after {10_000 // scale:,} requests, against {1000 // scale:,}", growth, "within 5%"]
    )
    idle, raised = isolated(idle_and_deadline, settings.threads)
    table.rows.append(["An idle Model", f"{idle:.2%} of a core", "under 1%"])
    table.rows.append(
        ["A 50 ms deadline on 64 x 128, the latest of 5", f"raised after {1e3 * raised:.0f} ms", "within 250 ms"]
    )
    sent = 5000 // scale
    outcome = isolated(stopping.interrupts, settings.threads, sent)
    summary = f"{outcome.lost} lost, {outcome.leaks} changed `bytes_held`, {outcome.megabytes:+.1f} MB resident"
    table.rows.append([f"{sent:,} interrupts during runs", summary, "none lost, nothing leaked"])
    if outcome.lost or outcome.leaks:
        table.faults.append(f"interrupts: {summary}")
    yield table
    yield kernel_deadlines(settings)


def kernel_deadlines(settings: Settings) -> Table:
    note = "The target is 150 ms. Unless it is marked, a kernel was still running after a second."
    table = Table("A 50 ms deadline inside one kernel", ["Kernel", "Raised after (ms)"], note=note)
    for name, (delay, is_long) in isolated(stopping.deadlines, settings.threads, settings.quick).items():
        table.rows.append([name if is_long else f"{name} (under a second)", None if delay is None else 1e3 * delay])
    return table


def request(seed: int) -> dict[str, np.ndarray]:
    batch, length = np.random.default_rng(seed).integers(1, (4, 33))
    return zoo.feeds("minilm", int(batch), int(length), seed=seed)


def under_load(threads: int, count: int) -> Counter[str]:
    """A twentieth of the requests are bad, and a twentieth are cancelled."""
    model = mindrt.load(zoo.path("minilm"), threads=threads)
    requests = [request(seed) for seed in range(min(DISTINCT_REQUESTS, count))]
    serial = [model.run(feeds)["last_hidden_state"] for feeds in requests]

    def ask(index: int, kind: int) -> str:
        feeds = requests[index]
        try:
            if kind == 0:
                model.run({**feeds, "input_ids": feeds["input_ids"] + 10**6})
                return "wrong"
            if kind == 1:
                future = model.submit(feeds)
                time.sleep(index % 4 / 1000)
                future.cancel()
                results = future.result()
            else:
                results = model.submit(feeds).result() if kind % 2 else model.run(feeds)
        except mindrt.InputError:
            return "refused" if kind == 0 else "wrong"
        except CancelledError:
            return "cancelled" if kind == 1 else "wrong"
        return "equal to the serial answer" if np.array_equal(results["last_hidden_state"], serial[index]) else "wrong"

    def client(seed: int) -> Counter[str]:
        return Counter(ask(*draw) for draw in np.random.default_rng(seed).integers(0, (len(requests), 20), (count, 2)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)), Counter())


def memory_over_time(threads: int, *marks: int) -> list[float]:
    model = mindrt.load(zoo.path("minilm"), threads=threads)
    readings = []
    for seed in range(1, max(marks) + 1):
        model.run(request(seed))
        if seed in marks:
            readings.append(stopping.resident_megabytes())
    return readings


def idle_and_deadline(threads: int) -> tuple[float, float]:
    model = mindrt.load(zoo.path("minilm"), threads=threads)
    feeds = zoo.feeds("minilm", 64, 128)
    delays = []
    for _ in range(5):
        start = time.perf_counter()
        try:
            model.run(feeds, timeout=0.05)
        except mindrt.DeadlineExceeded:
            delays.append(time.perf_counter() - start)
    model.submit(request(0), timeout=60).result()
    busy = time.process_time()
    time.sleep(3)
    return (time.process_time() - busy) / 3, max(delays)
