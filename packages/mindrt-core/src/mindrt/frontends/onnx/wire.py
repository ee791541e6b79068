"""Finds the weights in a serialised model without reading them.

Protobuf's parser would hold the file, a copy of it, and a third copy of each tensor that is asked for. So this walks
the wire format down to each initializer's `raw_data`, and leaves all the rest to that parser.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from mindrt.errors import ModelError
from mindrt.frontends.onnx.limits import MOST_ENTRIES
from mindrt.frontends.onnx.weights import SMALL, Span

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_MOST_TENSOR_FIELDS = 256


@dataclass(frozen=True)
class _Field:
    number: int
    whole: Span
    payload: Span | None
    """The contents of a string, of bytes or of a message."""


def split_weights(file: Span) -> tuple[ModelProto, dict[int, Span]]:
    """The model without its large initializers' data, and where that data lies, by the initializer's index."""
    model, weights = ModelProto(), {}
    for field in _fields(file):
        if field.number != ModelProto.GRAPH_FIELD_NUMBER or field.payload is None:
            model.MergeFromString(_bytes(field.whole))
            continue
        model.graph.SetInParent()
        for entry in _fields(field.payload):
            if entry.number != GraphProto.INITIALIZER_FIELD_NUMBER or not entry.payload or entry.whole.length < SMALL:
                model.graph.MergeFromString(_bytes(entry.whole))
            elif data := _split_tensor(entry.payload, model.graph.initializer.add()):
                weights[len(model.graph.initializer) - 1] = data
    return model, weights


def _split_tensor(message: Span, tensor: TensorProto) -> Span | None:
    data = None
    for index, field in enumerate(_fields(message)):
        if index == _MOST_TENSOR_FIELDS:
            # Its elements are written one to a field, which protobuf reads far more quickly.
            tensor.ParseFromString(_bytes(message))
            return None
        if field.number == TensorProto.RAW_DATA_FIELD_NUMBER and field.payload:
            data = field.payload
        else:
            tensor.MergeFromString(_bytes(field.whole))
    return data


def _bytes(span: Span) -> bytes:
    return span.read(0, span.length)


def _fields(message: Span) -> Iterator[_Field]:
    position = 0
    for _ in range(MOST_ENTRIES):
        if position == message.length:
            return
        head = message.read(position, min(2 * _LONGEST_VARINT, message.length - position))
        tag, header = _varint(head, 0)
        number, kind = divmod(tag, 8)
        if kind == _DELIMITED:
            length, header = _varint(head, header)
        elif kind == _VARINT:
            length = _varint(head, header)[1] - header
        elif kind in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[kind]
        else:
            raise DecodeError("unknown wire type")
        if position + header + length > message.length:
            raise DecodeError("a field runs past the end of its message")
        start = message.offset + position
        payload = Span(message.file, start + header, length) if kind == _DELIMITED else None
        yield _Field(number, Span(message.file, start, header + length), payload)
        position += header + length
    raise ModelError(f"the graph has more than {MOST_ENTRIES:,} entries, which is the limit.")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError("a number is cut short")
