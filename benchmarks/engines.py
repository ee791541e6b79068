"""mindrt and its peers behind one signature: from a file and a thread count to a function of feeds."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.zoo import Feeds

Run = Callable[[Feeds], list[np.ndarray]]

ONEDNN_LIMITS = {"avx2": "AVX2", "avx2-vnni": "AVX2_VNNI", "avx512": "AVX512_CORE", "avx512-vnni": "AVX512_CORE_VNNI"}
"""They hold OpenVINO to the instructions that mindrt is held to. onnxruntime has no such setting."""


@dataclass(frozen=True)
class Narrow:
    """How a workload leaves float32 behind. Its peers then run with their defaults."""

    precision: str | None = None
    """mindrt's option."""
    peers_model: str | None = None
    """What the peers run, if they need a file of their own."""


class Mindrt:
    def __init__(self, path: Path, threads: int, narrow: Narrow | None = None, skip_padding: str | None = None) -> None:
        import mindrt

        self.model = mindrt.load(
            path, threads=threads, precision=narrow and narrow.precision, skip_padding=skip_padding
        )

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return list(self.model.run(feeds).values())


def onnxruntime_session(path: Path, threads: int, narrow: Narrow | None = None) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino_request(path: Path, threads: int, narrow: Narrow | None = None) -> Run:
    if limit := ONEDNN_LIMITS.get(os.environ.get("MINDRT_CPU_TARGET", "")):
        os.environ["ONEDNN_MAX_CPU_ISA"] = limit
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if limit or not narrow:
        # Without the hint it computes in bfloat16 where the processor has that, and under a limit it can then crash.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if limit and "VNNI" not in limit:
        # Likewise, it would round the rows of a product of 4-bit weights for an instruction that it may not use.
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


ENGINES: dict[str, Callable[..., Run]] = {
    "mindrt": Mindrt,
    "onnxruntime": onnxruntime_session,
    "openvino": openvino_request,
}
