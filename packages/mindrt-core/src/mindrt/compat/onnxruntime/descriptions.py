"""What a session says of its model: `NodeArg` and `ModelMetadata`."""

from collections.abc import Mapping
from dataclasses import dataclass

from mindrt.compat.onnxruntime.element_types import type_name
from mindrt.ir.signature import ContainerType, Signature, TensorType

Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: Mapping[str, str]


def describe_model(signature: Signature) -> ModelMetadata:
    said = signature.description
    return ModelMetadata(
        producer_name=str(said["producer_name"]),
        graph_name=str(said["graph_name"]),
        graph_description=str(said["graph_description"]),
        domain=str(said["domain"]),
        description=str(said["description"]),
        version=int(said["version"]),
        custom_metadata_map=dict(signature.metadata),
    )


def describe_tensors(
    written_shapes: Mapping[str, tuple[Size, ...]], fixed: Mapping[str, int], types: Mapping[str, TensorType]
) -> list[NodeArg]:
    """`fixed` has the sizes that the session's options give to names."""
    described = []
    for name, type in types.items():
        tensor = type.content if isinstance(type, ContainerType) and type.kind == "optional" else type
        shape = _merge(tensor.shape or (), written_shapes.get(name, ()))
        described.append(NodeArg(name, _spelled(type), [fixed.get(str(size), size) for size in shape]))
    return described


def _spelled(type: TensorType) -> str:
    """Such as "seq(map(int64,tensor(float)))"."""
    if not isinstance(type, ContainerType):
        return type_name(type.dtype)
    key = type_name(type.key).removeprefix("tensor(").replace(")", ",") if type.kind == "map" else ""
    return f"{'seq' if type.kind == 'sequence' else type.kind}({key}{_spelled(type.content)})"


def _merge(inferred: tuple[Size, ...], written: tuple[Size, ...]) -> tuple[Size, ...]:
    """As ONNX does it: an inferred number comes first, then what the file says, then an inferred name."""
    if len(inferred) != len(written):
        return inferred
    pairs = zip(inferred, written, strict=True)
    return tuple(ours if isinstance(ours, int) or theirs is None else theirs for ours, theirs in pairs)
