"""The converters, by domain, name and first opset.

A converter is a function that builds one ONNX node from operators, and its signature is the node's schema:

    @converter("Flatten")
    def flatten(x: Value, *, axis: int = 1) -> Value: ...

Inputs come by position, and an omitted one is None. Attributes come by keyword, checked against their annotations and
converted to them. Two keywords are not attributes: `opset` is the version of the domain that the model imports, and
`outputs` is the number of outputs up to the last one that is not omitted. Results beyond those are dropped.
Optional attributes that several operators share can be declared once, in a TypedDict: `**shared: Unpack[Sliding]`.
`ranges.py` has the annotations that limit a number.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Annotated, Literal, TypeAlias, TypeVar, Union, Unpack, cast, get_args, get_origin, get_type_hints

import numpy as np

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends.onnx.element_types import dtype_of

DEFAULT = ""
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]

BuildT = TypeVar("BuildT", bound=Callable[..., object])
_NOT_ATTRIBUTES = frozenset({"opset", "outputs"})
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Converter:
    """Builds the nodes of one operator, from the opset `since` until the next converter's."""

    domain: str
    name: str
    build: Callable[..., object]
    since: int = 1
    containers: bool = False
    """Whether it may return sequences or optionals. It then calls `defer` itself, and its inputs may lack a type."""

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.build, eval_str=True).parameters

    def _of_kind(self, *kinds: object) -> list[inspect.Parameter]:
        return [parameter for parameter in self._parameters.values() if parameter.kind in kinds]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return self._of_kind(_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD, _Parameter.VAR_POSITIONAL)

    @cached_property
    def _attributes(self) -> dict[str, inspect.Parameter]:
        declared = self._of_kind(_Parameter.KEYWORD_ONLY)
        for rest in self._of_kind(_Parameter.VAR_KEYWORD):
            shared = (
                get_type_hints(get_args(rest.annotation)[0], include_extras=True)
                if get_origin(rest.annotation) is Unpack
                else {}
            )
            declared += [
                _Parameter(key, _Parameter.KEYWORD_ONLY, default=None, annotation=shared[key]) for key in shared
            ]
        return {each.name: each for each in declared if each.name not in _NOT_ATTRIBUTES}

    def check_inputs(self, place: str, inputs: Sequence[object]) -> None:
        """Raise unless `inputs` are as many as `build` takes, and of the kinds that it takes."""
        declared = list(self._inputs)
        if declared and declared[-1].kind is _Parameter.VAR_POSITIONAL:
            declared[-1:] = declared[-1:] * (len(inputs) - len(declared) + 1)
        if len(inputs) > len(declared):
            raise ModelError(f"{place}: it has {len(inputs)} inputs, but takes at most {len(declared)}.")
        for index, parameter in enumerate(declared):
            given, kinds = inputs[index] if index < len(inputs) else None, _alternatives(parameter.annotation)
            if given is None:
                if parameter.default is parameter.empty and type(None) not in kinds:
                    raise ModelError(f"{place}: input {index} is required, but it is missing.")
            elif not any(kind is parameter.empty or isinstance(given, get_origin(kind) or kind) for kind in kinds):
                raise ModelError(f"{place}: input {index} cannot be {given!r}.")

    def keywords(self, place: str, attributes: Mapping[str, object], opset: int, outputs: int) -> dict[str, object]:
        """The keyword arguments of `build` for a node."""
        for name, parameter in self._attributes.items():
            if name not in attributes and parameter.default is parameter.empty:
                raise ModelError(f"{place}: the attribute {name!r} is required, but it is missing.")
        keywords = {}
        for name, given in attributes.items():
            if name in self._attributes:
                annotation = self._attributes[name].annotation
                keywords[name] = _as_annotated(given, annotation, f"{place}: the attribute {name!r}")
            elif any(get_origin(rest.annotation) is not Unpack for rest in self._of_kind(_Parameter.VAR_KEYWORD)):
                keywords[name] = given
            else:
                raise UnsupportedError(f"{place}: mindrt knows no attribute {name!r} of {self.name} in opset {opset}.")
        extras = {"opset": opset, "outputs": outputs}
        return keywords | {name: extra for name, extra in extras.items() if name in self._parameters}


def _alternatives(annotation: object) -> tuple[type, ...]:
    """The types that an annotation allows, with unions and aliases taken apart."""
    if hasattr(annotation, "__value__"):  # an alias from a `type` statement, such as NDArray since NumPy 2.5
        return _alternatives(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return tuple(kind for member in get_args(annotation) for kind in _alternatives(member))
    return (cast(type, annotation),)


def _as_annotated(given: object, annotation: object, what: str) -> object:
    if annotation is _Parameter.empty:
        return given
    for kind in _alternatives(annotation):
        origin, arguments = get_origin(kind) or kind, get_args(kind)
        if origin is Annotated:
            plain, allowed = arguments
            number = _as_annotated(given, plain, what)
            if allowed.holds(number):
                return number
            raise ModelError(f"{what} must be {allowed.words}, not {given!r}.")
        if origin is bool and isinstance(given, int) and given not in (0, 1):
            raise ModelError(f"{what} must be 0 or 1, not {given}.")
        if origin is Literal:
            if isinstance(given, int | str) and given in arguments:
                return given
            raise ModelError(f"{what} must be one of {', '.join(map(repr, arguments))}, not {given!r}.")
        if isinstance(given, tuple) and origin in (tuple, Sequence):
            is_open = not arguments or arguments[0] is object
            return given if is_open else tuple(_as_annotated(element, arguments[0], what) for element in given)
        if isinstance(given, int) and origin in (bool, float):
            return origin(given)
        if isinstance(given, int) and origin is np.dtype:
            return dtype_of(given, what)
        if isinstance(given, origin):
            return given
    raise ModelError(f"{what} cannot be of type {type(given).__name__}.")


class Registry:
    """Converters by operator. Among those of one operator and first opset, the last to be added wins."""

    def __init__(self, converters: Iterable[Converter] = ()) -> None:
        self.operators: dict[tuple[str, str], dict[int, Converter]] = {}
        for each in converters:
            self.add(each)

    def add(self, converter: Converter) -> None:
        self.operators.setdefault((converter.domain, converter.name), {})[converter.since] = converter

    def find(self, domain: str, name: str, opset: int) -> Converter | None:
        versions = self.operators.get((domain, name), {})
        return versions.get(max((since for since in versions if since <= opset), default=0))


BUILT_IN = Registry()


def converter(
    *names: str, since: int = 1, domain: str = DEFAULT, containers: bool = False
) -> Callable[[BuildT], BuildT]:
    """A decorator that makes a function the converter of the operators `names`."""

    def register(build: BuildT) -> BuildT:
        for name in names:
            BUILT_IN.add(Converter(domain, name, build, since, containers))
        return build

    return register
