"""A run's feeds, from files and from the sizes on the command line."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from mindrt.cli.files import feed_from, parse_json, read_file
from mindrt.cli.terminal import note
from mindrt.errors import InputError
from mindrt.ir import dtypes
from mindrt.ir.signature import ContainerType, Signature, TensorType
from mindrt.serving.feeds import unknown_name

MOST_GENERATED_ELEMENTS = 2**28

Sizes = Mapping[str, tuple[int, ...]]
Feeds = dict[str, object]


def named_sizes(texts: Iterable[str], example: str) -> Sizes:
    found = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = [part.strip() for part in sizes.replace("x", ",").split(",")] if sizes else []
        if not name or not all(part.isdecimal() and len(part) < 19 for part in parts):
            raise click.BadParameter(f"{text!r} is not a name and whole numbers, like {example}.")
        if name in found:
            raise click.BadParameter(f"{name!r} is given twice.")
        found[name] = tuple(map(int, parts))
    return found


@dataclass(frozen=True)
class Inputs:
    given: tuple[str, ...]
    dims: Sizes
    """One or more sizes for each named dimension."""
    shapes: Sizes
    seed: int | None

    @property
    def are_given(self) -> bool:
        return bool(self.given or self.dims or self.shapes) or self.seed is not None

    def one(self, signature: Signature) -> Feeds:
        if any(len(sizes) > 1 for sizes in self.dims.values()):
            raise click.UsageError("only `mindrt bench` takes several sizes for one --dim.")
        return next(self.each(signature))[1]

    def each(self, signature: Signature) -> Iterator[tuple[dict[str, int], Feeds]]:
        """The sizes and feeds for each combination of `dims`."""
        given = _read_all(self.given, signature)
        if given and not self.dims and not self.shapes and self.seed is None:
            yield {}, given  # an input that was forgotten is an error, and is not made up
            return
        self._check_names(signature)
        shapes = {name: feed.shape for name, feed in given.items() if isinstance(feed, np.ndarray)}
        known = _sizes_in({**self.shapes, **shapes}, signature)
        missing = {name: type for name, type in signature.inputs.items() if name not in given}
        self._report_defaults(missing, known)
        for combination in itertools.product(*self.dims.values()):
            chosen = dict(zip(self.dims, combination, strict=True))
            for name, size in chosen.items():
                if known.get(name, size) != size:
                    raise InputError(f"--dim makes {name!r} {size}, but another input makes it {known[name]}.")
            random = np.random.default_rng(self.seed or 0)
            yield (
                chosen,
                given | {name: self._generate(name, missing[name], known | chosen, random) for name in missing},
            )

    def _check_names(self, signature: Signature) -> None:
        named = sorted(
            {size for type in signature.inputs.values() for size in type.shape or () if isinstance(size, str)}
        )
        for name, sizes in self.dims.items():
            if name not in named:
                listed = f"They are {', '.join(map(repr, named))}." if named else "It has none: use --shape."
                raise InputError(f"{name!r} is not among the model's named dimensions. {listed}")
            if not sizes:
                raise InputError(f"--dim gives {name!r} no size.")
        for name in self.shapes:
            if name not in signature.inputs:
                raise InputError(unknown_name("input", name, signature.inputs))

    def _report_defaults(self, missing: Mapping[str, TensorType], known: Mapping[str, int]) -> None:
        unset = {
            repr(size) if size else f"axis {axis} of {name!r}": None
            for name, type in missing.items()
            for axis, size in enumerate(type.shape or ())
            if not (name in self.shapes or isinstance(size, int) or size in known or size in self.dims)
        }
        if unset:
            note(f"Taking 1 for {', '.join(unset)}. Set sizes with --dim or --shape.")

    def _generate(self, name: str, type: TensorType, sizes: Mapping[str, int], random: np.random.Generator) -> object:
        """Integers are all 1, which is nearly always a valid index, length and mask. A sequence has one element."""
        if isinstance(type, ContainerType):
            if type.kind == "sequence":
                return [self._generate(name, type.content, sizes, random)]
            return {} if type.kind == "map" else self._generate(name, type.content, sizes, random)
        if type.dtype is None or (type.shape is None and name not in self.shapes):
            raise InputError(f"input {name!r} is {type}, which is too little to generate it. Use --input or --shape.")
        declared = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in type.shape or ()]
        shape = self.shapes.get(name, declared)
        if math.prod(size or 1 for size in shape) > MOST_GENERATED_ELEMENTS or len(shape) > 64:
            limit = f"{MOST_GENERATED_ELEMENTS:,} elements and 64 axes"
            raise InputError(
                f"input {name!r} would have the shape {list(shape)}, and mindrt generates at most {limit}."
            )
        if type.dtype == dtypes.STRING:
            return np.full(shape, "1", type.dtype)
        if type.dtype in dtypes.FLOATS:
            return random.standard_normal(shape, np.float32).astype(type.dtype, copy=False)
        return np.ones(shape, type.dtype)


def _sizes_in(shapes: Sizes, signature: Signature) -> dict[str, int]:
    """What these inputs' shapes say of the named dimensions."""
    return {
        dimension: size
        for name, type in signature.inputs.items()
        for dimension, size in zip(type.shape or (), shapes.get(name, ()), strict=False)
        if isinstance(dimension, str)
    }


def _read_all(arguments: Iterable[str], signature: Signature) -> Feeds:
    types, feeds = {**signature.inputs, **signature.optional}, {}
    for argument in arguments:
        for name, data in _read(argument, signature).items():
            if name not in types:
                raise InputError(f"{argument}: {unknown_name('input', name, signature.inputs)}")
            if name in feeds:
                raise InputError(f"input {name!r} is given twice.")
            try:
                feeds[name] = feed_from(data, types[name])
            except InputError as error:
                raise InputError(f"{argument}: input {name!r}: {error}") from error
    return feeds


def _read(argument: str, signature: Signature) -> Mapping[str, object]:
    """What one --input holds, by name."""
    if "=" in argument and not os.path.exists(argument):
        names = [name for name in signature.inputs if argument.startswith(f"{name}=")]  # a name may hold a "=" too
        name = max(names, key=len, default=argument.partition("=")[0])
        text = argument[len(name) + 1 :]
        inline = text[:1] in tuple('[{"-0123456789') or text in ("true", "false", "null")
        data = _parse_inline(name, text) if inline and not os.path.exists(text) else read_file(Path(text).expanduser())
        if isinstance(data, dict) and _is_map(signature.inputs.get(name)) and not isinstance(data.get(name), dict):
            return {name: data}
        if isinstance(data, dict) and name not in data and len(data) != 1:
            raise InputError(f"{text!r} holds {list(data)}, and none of them is {name!r}.")
        return {name: data.get(name, next(iter(data.values()))) if isinstance(data, dict) else data}
    path = Path(argument)
    data = read_file(path)
    if isinstance(data, dict):
        if not data:
            raise InputError(f"{argument!r} holds no inputs.")
        return data
    if path.stem not in signature.inputs and len(signature.inputs) != 1:
        raise InputError(f"say which input {argument!r} is, as NAME={argument}. They are {list(signature.inputs)}.")
    return {path.stem if path.stem in signature.inputs else next(iter(signature.inputs)): data}


def _is_map(type: TensorType | None) -> bool:
    return isinstance(type, ContainerType) and (
        type.kind == "map" or (type.kind == "optional" and _is_map(type.content))
    )


def _parse_inline(name: str, text: str) -> object:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"input {name!r}: {text[:80]!r} is neither a file nor JSON ({error}).") from error
