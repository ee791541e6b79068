"""Quantise one of the zoo's image models as its users would: `python -m benchmarks.quantising model file`."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from benchmarks import pictures, zoo

CALIBRATION_SEED = 1000
"""Accuracy is measured on crops of other seeds."""


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray) -> None:
        self._feeds = ({name: image[None]} for image in images)

    def get_next(self) -> zoo.Feeds | None:
        return next(self._feeds, None)


def quantise(model: str, file: str | Path, **settings: object) -> None:
    """QDQ, with a scale for each filter and uint8 activations, unless `settings` say otherwise."""
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, **settings}
    (name,) = zoo.feeds(model)
    source = zoo.path(model)
    if any(node.op_type == "BatchNormalization" for node in onnx.load(source, load_external_data=False).graph.node):
        # As onnxruntime's guide says. Torch's exporter has already folded them.
        quantization.quant_pre_process(source, file, skip_symbolic_shape=True)
        source = Path(file)
    quantization.quantize_static(source, file, Calibration(name, pictures.crops(36, CALIBRATION_SEED)), **settings)


if __name__ == "__main__":
    quantise(*sys.argv[1:])
