"""Opens what was passed to `load`: a path, a path on the Hugging Face hub, bytes or a `ModelProto`."""

import os
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends import hub
from mindrt.frontends.onnx.external import ExternalData, ExternalFiles, refuse_pointer
from mindrt.frontends.onnx.interface import build_graph
from mindrt.frontends.onnx.limits import TOO_DEEP
from mindrt.frontends.onnx.parser import Parser
from mindrt.frontends.onnx.syntax import Description, OnnxModel
from mindrt.frontends.onnx.tensors import STORE_LOCATION, TensorReader
from mindrt.frontends.onnx.weights import Span, WeightStore
from mindrt.frontends.onnx.wire import split_weights
from mindrt.hooks.records import ImportContext
from mindrt.ir import Graph
from mindrt.ir.signature import Signature, TensorType
from mindrt.options import Options

_ORT_MARK = b"ORTM"
"""The identifier of a FlatBuffers file, which follows its first four bytes."""


@dataclass(frozen=True)
class OnnxSource:
    """A model that has been read and checked. It no longer depends on its files, and pickles with its weights."""

    model: OnnxModel
    message: bytes
    """The serialised `ModelProto`, with `store` as its only external data."""
    store: WeightStore
    external_files: Mapping[str, os.stat_result] = field(default_factory=dict)

    @property
    def description(self) -> Description:
        return self.model.description

    @property
    def declared_outputs(self) -> dict[str, TensorType]:
        """The outputs' types as the file gives them, right or wrong."""
        return dict(zip(self.model.graph.outputs, self.model.graph.declared_outputs, strict=True))

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        return build_graph(self.model, context)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.message, {STORE_LOCATION: self.store.contents()})


def _unpickle(message: bytes, external: Mapping[str, bytes]) -> OnnxSource:
    """Stored pickles name this function, so it keeps its place and its arguments."""
    return _read(Span.of(message), ExternalData(external), "the pickled model")


def open_source(source: object, options: Options | None = None) -> OnnxSource | None:
    """The model that `source` holds or names, or None if `source` is of no type that could."""
    if isinstance(source, ModelProto):
        return _read(deepcopy(source), ExternalData(), "the model")
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(Span.of(bytes(source)), ExternalData(), "the model's bytes")
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.fsdecode(source)
    fetch = partial(hub.download, name) if name.startswith(hub.SCHEME) else None
    path = fetch() if fetch else Path(name)
    try:
        if not path.is_file():
            reason = "it is not a file; name the model's .onnx file" if path.exists() else "there is no such file"
            raise ModelError(f"cannot load {name!r}: {reason}.")
        with path.open("rb") as file, closing(ExternalFiles(path, fetch)) as external:
            return _read(Span(file, 0, path.stat().st_size), external, repr(name))
    except OSError as error:
        raise ModelError(f"cannot load {name[:1000]!r}: {error.strerror}.") from error


def _read(source: Span | ModelProto, external: ExternalData, subject: str) -> OnnxSource:
    try:
        if isinstance(source, Span):
            if not source.length:
                raise ModelError("the file is empty.")
            refuse_pointer(source, "it")
            if source.read(0, min(source.length, 8))[4:] == _ORT_MARK:
                raise UnsupportedError(
                    "it is in the .ort format, which holds onnxruntime's own kernels and is not ONNX. "
                    "Load the .onnx file that it was converted from."
                )
        message, weights = split_weights(source) if isinstance(source, Span) else (source, {})
        tensors = TensorReader(external)
        model = Parser(tensors).model(message, weights)
        return OnnxSource(model, message.SerializeToString(), tensors.store, external.files)
    except DecodeError as error:
        # Protobuf has a limit of its own on nesting, a little past ours.
        reason = TOO_DEEP if "depth" in str(error).lower() else "it is truncated, damaged or not an ONNX model."
        raise ModelError(f"cannot load {subject}: {reason}") from error
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"cannot load {subject}: {error}") from error.__cause__
