"""Checks a range of seeds and prints each fault. The last line says where to go on after an interruption."""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.fuzz.trials import check

_SEEDS_FOR_A_LINE = 100
_SEEDS_FOR_A_PROCESS = 2000


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    faults = 0
    # In a process of their own, so that a kernel which crashes is one more report.
    worker = ProcessPoolExecutor(1, max_tasks_per_child=_SEEDS_FOR_A_PROCESS)
    for seed in seeds:
        try:
            report = worker.submit(check, seed).result()
        except BrokenProcessPool:
            report = f"seed {seed}: the process died"
            worker = ProcessPoolExecutor(1, max_tasks_per_child=_SEEDS_FOR_A_PROCESS)
        except Exception:
            report = f"seed {seed}: {traceback.format_exc()}"
        if report:
            faults += 1
            print(report, flush=True)
        if (seed + 1) % _SEEDS_FOR_A_LINE == 0 or seed == seeds[-1]:
            print(f"checked {seeds[0]} to {seed}: {faults} faults", flush=True)
    worker.shutdown()
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
