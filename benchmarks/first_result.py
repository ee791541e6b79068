"""What `benchmarks.startup` starts: a program that imports only its engine, loads a model and runs it once.

    python first_result.py ENGINE MODEL FEEDS THREADS [FOLDER]

It prints a line at its first result and another about itself, and ends when its input is closed.
"""

import pickle
import sys

engine, path, feeds_path, threads, *folder = sys.argv[1:]
with open(feeds_path, "rb") as file:
    feeds = pickle.load(file)

if engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    options.log_severity_level = 3
    results = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)
else:
    import mindrt

    model = mindrt.load(path, threads=int(threads), cache=folder[0] if folder else None)
    results = list(model.run(feeds).values())
print(flush=True)

import json  # noqa: E402
import zlib  # noqa: E402

facts = {
    "bits": [zlib.crc32(result.tobytes()) for result in results],
    "compiles": model.stats().compiles if engine == "mindrt" else 0,
    "imports": [name for name in ("onnx", "llvmlite") if name in sys.modules],
}
print(json.dumps(facts), flush=True)
sys.stdin.read()
