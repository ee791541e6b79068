"""The converter for ImageDecoder."""

from typing import Literal

from mindrt import operators as op
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Value


@converter("ImageDecoder", since=20)
def decode_image(data: Value, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> Value:
    pixels = op.decode_image(data, grey=pixel_format == "Grayscale")
    return op.flip(pixels, 2) if pixel_format == "BGR" else pixels
