"""The operator that reads a picture's file."""

from mindrt.ir import Value, ValueType, dtypes, new_size, operator, require


@operator()
def decode_image(data: Value, *, grey: bool) -> ValueType:
    """The bytes of a BMP, JPEG, JPEG 2000, TIFF, PNG, WebP or PNM file as uint8 [height, width, channels].

    The channels are red, green and blue, or else one of `grey`. What cannot be decoded has no height and no width.
    """
    require(data.dtype == dtypes.UINT8 and data.rank == 1, "expected a vector of uint8, not {}", data.type)
    return ValueType(dtypes.UINT8, (new_size("height"), new_size("width"), 1 if grey else 3))
