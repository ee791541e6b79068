"""Finds the weights in a serialised model without reading them.

Protobuf's parser would hold the file, a copy of it, and a third copy of each tensor that is asked for. So this walks
the wire format down to each initializer's `raw_data`, and leaves all the rest to that parser.
"""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from mindrt.errors import ModelError
from mindrt.frontends.onnx.limits import MOST_ENTRIES
from mindrt.frontends.onnx.weights import SMALL, Span

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_MOST_TENSOR_FIELDS = 256


def split_weights(file: Span) -> tuple[ModelProto, dict[int, Span]]:
    """The model without its large initializers' data, and where that data lies, by the initializer's index."""
    model, weights = ModelProto(), {}
    for graph in _large_fields(file, ModelProto.GRAPH_FIELD_NUMBER, model):
        for initializer in _large_fields(graph, GraphProto.INITIALIZER_FIELD_NUMBER, model.graph):
            tensor = model.graph.initializer.add()
            for data in _large_fields(initializer, TensorProto.RAW_DATA_FIELD_NUMBER, tensor, _MOST_TENSOR_FIELDS):
                weights[len(model.graph.initializer) - 1] = data
    return model, weights


def _large_fields(message: Span, number: int, rest: Message, most_fields: int | None = None) -> Iterator[Span]:
    """The contents of each large field of this `number`. All other fields are merged into `rest`, in their order.

    After `most_fields` fields it stops looking: a tensor may list its elements one to a field.
    """
    merged = 0
    for tag, start, contents, end in islice(_fields(message), most_fields):
        if tag == number << 3 | _DELIMITED and end - contents >= SMALL:
            rest.MergeFromString(message.read(merged, start - merged))
            yield Span(message.file, message.offset + contents, end - contents)
            merged = end
    rest.MergeFromString(message.read(merged, message.length - merged))


def _fields(message: Span) -> Iterator[tuple[int, int, int, int]]:
    """For each field its tag, and where it starts, where its contents start, and where it ends."""
    position = 0
    for _ in range(MOST_ENTRIES):
        if position == message.length:
            return
        head = message.read(position, min(2 * _LONGEST_VARINT, message.length - position))
        tag, header = _varint(head, 0)
        number, kind = divmod(tag, 8)
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise DecodeError("a tag is not valid")
        if kind == _DELIMITED:
            length, header = _varint(head, header)
        else:
            length = _FIXED_WIDTHS.get(kind) or _varint(head, header)[1] - header
        end = position + header + length
        if end > message.length:
            raise DecodeError("a field runs past the end of its message")
        yield tag, position, position + header, end
        position = end
    raise ModelError(f"the graph has more than {MOST_ENTRIES:,} entries, which is the limit.")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError("a number is cut short")
