"""Quantise the weights of the zoo's transformers as their users would, with no calibration data.

`python -m benchmarks.weight_quantising recipe file`
"""

import sys
from functools import partial

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks import zoo


def to_4_bits(model: str, file: str) -> None:
    job = MatMulNBitsQuantizer(whole(model), block_size=32, is_symmetric=True, accuracy_level=4)
    job.process()
    onnx.save(job.model.model, file)


def to_bytes(model: str, file: str) -> None:
    """As the published MiniLM was: a scale for each column, and 7 bits, with which AVX2 does not saturate."""
    quantize_dynamic(whole(model), file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)


def whole(model: str) -> onnx.ModelProto:
    """Without the exporter's declared shapes, at some of which the quantiser's own inference stops."""
    proto = onnx.load(zoo.path(model))
    del proto.graph.value_info[:]
    return proto


RECIPES = {"smollm2-int4": partial(to_4_bits, "smollm2"), "vit-int8": partial(to_bytes, "vit")}

if __name__ == "__main__":
    RECIPES[sys.argv[1]](sys.argv[2])
