"""The kernel that decodes pictures, through Pillow."""

import io
from importlib.util import find_spec

import numpy as np

from mindrt.backend import Array, Node
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import NUMPY_KERNELS

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""Pillow knows many more, and for some it starts other programs."""


def _lacks_pillow(node: Node) -> str | None:
    return None if find_spec("PIL") else "decoding images needs Pillow: install mindrt-cpu[images]"


@NUMPY_KERNELS.register(op.decode_image, unless=_lacks_pillow)
def decode_image(data: Array, *, grey: bool) -> Array:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as image:
            # Converting would clip samples of 16 bits, and not scale them.
            is_deep = image.mode.startswith("I")
            shallow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if is_deep else image
            return np.atleast_3d(np.array(shallow.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, 1 if grey else 3), np.uint8)
