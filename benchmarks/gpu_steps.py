"""The steps of `benchmarks.gpu_check`: `python -m benchmarks.gpu_steps DEVICE STEP SECONDS`.

Each prints what it finds as it goes, and yields what is wrong. The reference is Torch's eager mode on the processor.
"""

import faulthandler
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np

import mindrt
from benchmarks import gpu, report, zoo
from benchmarks.section import Settings

_TOKENS = 200
_PROMPT = 9
_MOST_CAPTURES = 12
_LARGEST_FLOAT32_ERROR = 1e-3
_WARNING_SECONDS = 2
"""So long before its time is up, a step writes down where each of its threads is."""


@dataclass(frozen=True)
class Visit:
    device: str
    deadline: float

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "torch-cpu"

    def load(self, file: bytes, precision: str | None, **device_options: object) -> mindrt.Model:
        start = time.perf_counter()
        model = mindrt.load(
            file, device=self.device, precision=precision, fallback=False, device_options=device_options
        )
        print(f"loaded in {precision or 'float32'} with {device_options} in {time.perf_counter() - start:.1f} s")
        return model


def compare(what: str, found: np.ndarray, expected: np.ndarray, precision: str | None) -> Iterator[str]:
    from benchmarks.gpu_models import least_cosine

    error, cosine = zoo.error(found, expected), least_cosine(found, expected)
    print(f"  {what}: error {error:.1e}, least cosine {cosine:.6f}")
    if not (cosine >= gpu.LEAST_COSINE and (precision or error <= _LARGEST_FLOAT32_ERROR)):
        yield f"{what} in {precision or 'float32'} differs from Torch's result on the processor"


def fallbacks(model: mindrt.Model) -> Iterator[str]:
    """What `explain()` says of kernels that did not compile and of graphs that were not kept."""
    lines = [line.strip() for line in model.explain().splitlines() if "failed" in line or "was dropped" in line]
    yield from lines[:5]


def _encoder(visit: Visit) -> tuple[bytes, Callable[[zoo.Feeds], np.ndarray]]:
    from benchmarks import gpu_engines, gpu_models

    module = gpu_models.build("minilm", shallow=visit.is_rehearsal)
    return gpu_models.export("minilm", module), gpu_engines.through_torch(module, "cpu")


def minilm(visit: Visit) -> Iterator[str]:
    """Without graphs: first Torch's kernels alone, and then with Triton's."""
    import torch

    print(
        f"Python {platform.python_version()}", *(f"{it} {version(it)}" for it in ("numpy", "torch", "triton")), sep=", "
    )
    print(torch.cuda.get_device_name(visit.device) if not visit.is_rehearsal else "A rehearsal on the processor")
    file, reference = _encoder(visit)
    feeds = zoo.tokens(np.random.default_rng(0), 3, 37)
    ways = [{}] if visit.is_rehearsal else [{"graphs": 0, "triton": False}, {"graphs": 0}]
    for options in ways:
        for precision in (None, "float16"):
            with visit.load(file, precision, **options) as model:
                yield from compare("3 x 37", *model.run(feeds).values(), reference(feeds), precision)
                yield from fallbacks(model)


def replay(visit: Visit) -> Iterator[str]:
    """One capture serves four lengths, and after `trim()` another does."""
    file, reference = _encoder(visit)
    random = np.random.default_rng(0)
    for precision in (None, "float16"):
        with visit.load(file, precision) as model:
            for _ in range(2):
                for length in (37, 40, 33, 38):
                    feeds = zoo.tokens(random, 3, length)
                    yield from compare(f"3 x {length}", *model.run(feeds).values(), reference(feeds), precision)
                print(f"  {model.stats()}")
                model.trim()
            if not visit.is_rehearsal and model.stats().captures != 2:
                yield f"there were {model.stats().captures} captures, not 2"
            yield from fallbacks(model)


def decoder(visit: Visit) -> Iterator[str]:
    """SmolLM2's architecture, a token at a time with its cache as state, against one pass over the whole text."""
    from benchmarks import gpu_decoder

    module = gpu_decoder.build(**({"num_hidden_layers": 2, "vocab_size": 512} if visit.is_rehearsal else {}))
    file = gpu_decoder.export(module)
    tokens = np.random.default_rng(0).integers(0, module.config.vocab_size, (1, _PROMPT + _TOKENS))
    expected = gpu_decoder.whole_pass(module, tokens)[0]
    for precision in (None, "float16"):
        with visit.load(file, precision) as model:
            logits, times = [], [time.perf_counter()]
            for step in gpu_decoder.decode(model, tokens, _PROMPT):
                logits.append(step[0])
                times.append(time.perf_counter())
            captures, ms = model.stats().captures, 1e3 * np.diff(times)[1:]
            print(f"  ms a token: median {statistics.median(ms):.2f}, mean {ms.mean():.2f}; {captures} captures")
            yield from compare(f"{_TOKENS} tokens", np.concatenate(logits), expected, precision)
            if not visit.is_rehearsal and not 0 < captures <= _MOST_CAPTURES:
                yield f"there were {captures} captures, not 1 to {_MOST_CAPTURES}"
            yield from fallbacks(model)


def benchmark(workload: str, visit: Visit) -> Iterator[str]:
    for table in gpu.measure(Settings(1, quick=workload != gpu.STREAM, names=[workload], device=visit.device)):
        print(report.markdown(table))
        yield from table.faults


def operators(visit: Visit) -> Iterator[str]:
    """Torch's kernels, and then for as long as there is time, Triton's."""
    from mindrt.testing import Verdict
    from mindrt.testing.kit import Kit

    parts = [("Torch's kernels", False, None, ["float32", "float16", "int64"])]
    if not visit.is_rehearsal:
        parts += [("fused groups", True, ["fused"], ["float32"]), ("Triton's kernels", True, None, ["float32"])]
    stop = visit.deadline - 5 * _WARNING_SECONDS
    for title, triton, names, dtypes in parts:
        checks = Kit({"device": visit.device, "device_options": {"triton": triton}}, names, dtypes).checks()
        verdicts = Counter()
        for finding in (check.run() for check in checks if time.monotonic() < stop):
            verdicts[finding.verdict] += 1
            if finding.verdict is Verdict.WRONG:
                yield str(finding)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        print(f"{title}: time for {verdicts.total()} of {len(checks)} checks; {counts}")


STEPS = {
    "minilm": minilm,
    "replay": replay,
    "decoder": decoder,
    "minilm-latency": partial(benchmark, "minilm"),
    "changing-lengths": partial(benchmark, gpu.STREAM),
    "bert-latency": partial(benchmark, "bert"),
    "operators": operators,
}


def main(device: str, step: str, seconds: str) -> int:
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - _WARNING_SECONDS, 1))
    visit = Visit(device, time.monotonic() + float(seconds))
    mindrt.tensor(0, device=device)  # Says why, where the device cannot be used.
    status = 0
    for fault in STEPS[step](visit):
        print(f"FAULT: {fault}")
        status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
