"""mindrt and its peers behind one signature: from a file and a thread count to a function of feeds."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.zoo import Feeds

Run = Callable[[Feeds], list[np.ndarray]]


class Mindrt:
    def __init__(self, path: Path, threads: int) -> None:
        import mindrt

        self.model = mindrt.load(path, threads=threads)

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        return list(self.model.run(feeds).values())


def onnxruntime_session(path: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino_request(path: Path, threads: int) -> Run:
    import openvino

    # Without the precision hint it computes in bfloat16 where the processor has that.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


ENGINES: dict[str, Callable[[Path, int], Run]] = {
    "mindrt": Mindrt,
    "onnxruntime": onnxruntime_session,
    "openvino": openvino_request,
}
