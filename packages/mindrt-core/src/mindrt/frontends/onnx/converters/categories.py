"""Converters for the operators of `ai.onnx.ml` that deal in labels: encoders of categories, and maps."""

from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.containers import Boxed, Map, when_typed
from mindrt.frontends.onnx.converters.arithmetic import cast
from mindrt.frontends.onnx.converters.operands import require_all
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import ML, Floats, Ints, Strings, converter
from mindrt.ir import Array, Value, constant, defer, dtypes, require
from mindrt.ir.signature import ContainerType, TensorType

_UNUSED = "_Unused"
_CAST_TO = {"TO_FLOAT": dtypes.FLOAT32, "TO_STRING": dtypes.STRING, "TO_INT64": dtypes.INT64}


def _only(what: str, strings: Strings = (), ints: Ints = (), floats: Floats = (), tensor: Array | None = None) -> Array:
    """The one that is given among the attributes which differ only in their types."""
    forms = {dtypes.STRING: strings, dtypes.INT64: ints, dtypes.FLOAT32: floats}
    given = [np.array(form, dtype) for dtype, form in forms.items() if form]
    given += [] if tensor is None else [tensor.reshape(-1)]
    require(len(given) == 1, "it must have exactly one list of {}, not {}", what, len(given))
    return given[0]


def _positions(x: Value, keys: Array) -> Value:
    return op.look_up(x, vocabulary=op.Vocabulary(keys))


def _translated(x: Value, keys: Array, values: Array, default: object) -> Value:
    require(len(keys) == len(values), "it has {} keys for {} values", len(keys), len(values))
    # An unknown key has the position -1, which is the last.
    return op.take(constant(np.append(values, np.array([default], values.dtype))), _positions(x, keys), axis=0)


@converter("CategoryMapper", domain=ML)
def map_categories(
    x: Value, *, cats_int64s: Ints, cats_strings: Strings, default_int64: int = -1, default_string: str = _UNUSED
) -> Value:
    numbers, strings = np.array(cats_int64s, dtypes.INT64), np.array(cats_strings, dtypes.STRING)
    if x.dtype == dtypes.STRING:
        return _translated(x, strings, numbers, default_int64)
    return _translated(x, numbers, strings, default_string)


@converter("LabelEncoder", domain=ML)
def number_labels(
    x: Value, *, classes_strings: Strings, default_int64: int = -1, default_string: str = _UNUSED
) -> Value:
    numbers = tuple(range(len(classes_strings)))
    return map_categories(
        x, cats_int64s=numbers, cats_strings=classes_strings, default_int64=default_int64, default_string=default_string
    )


@converter("LabelEncoder", domain=ML, since=2)
def encode_labels(
    x: Value,
    *,
    keys_strings: Strings = (),
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_tensor: Array | None = None,
    values_strings: Strings = (),
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_tensor: Array | None = None,
    default_string: str = _UNUSED,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
) -> Value:
    keys = _only("keys", keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = _only("values", values_strings, values_int64s, values_floats, values_tensor)
    if default_tensor is not None:
        fits = default_tensor.size == 1 and default_tensor.dtype == values.dtype
        require(fits, "default_tensor must be a single {}, as the values are", dtypes.name(values.dtype))
        return _translated(x, keys, values, default_tensor.item())
    number = default_float if values.dtype in dtypes.FLOATS else default_int64
    return _translated(x, keys, values, default_string if values.dtype == dtypes.STRING else number)


@converter("OneHotEncoder", domain=ML)
def one_hot(x: Value, *, cats_strings: Strings = (), cats_int64s: Ints = (), zeros: bool = True) -> Value:
    categories = _only("categories", cats_strings, cats_int64s)
    positions = _positions(op.cast(x, dtypes.INT64) if x.dtype in dtypes.NUMBERS else x, categories)
    if not zeros:
        require_all(op.less_equal(0, positions), "an element is none of the categories, and zeros is 0")
    return op.cast(op.equal(op.expand_dims(positions, -1), op.iota(size=len(categories))), dtypes.FLOAT32)


@converter("ZipMap", domain=ML, containers=True)
def zip_maps(x: Value, *, classlabels_strings: Strings = (), classlabels_int64s: Ints = ()) -> Boxed:
    labels = _only("labels", classlabels_strings, classlabels_int64s)

    def build(x: Value) -> Value:
        return op.box_maps(op.expand_dims(x, 0) if x.rank == 1 else x, vocabulary=op.Vocabulary(labels))

    return Boxed(when_typed(build, x), ContainerType("map", TensorType(dtypes.FLOAT32, ()), labels.dtype))


def _entries(x: Map) -> tuple[Value, Value]:
    key, value = x.type.key, x.type.content.dtype
    require(key is not None and value is not None, "expected a map of numbers or strings, not {}", x.type)
    keys, values = defer(lambda box: op.unbox_map.many(box, key=key, value=value), [x.box], 2)
    return keys, values


def _placed(values: Value, positions: Value, width: int, fill: Array) -> Value:
    """One row of `fill`, with `values` at their `positions`. Those at -1 are left out."""
    row = op.scatter_along_axis(op.broadcast_to(constant(fill), shape=(width + 1,)), positions, values, axis=0)
    return op.expand_dims(op.narrow(row, 0, 0, width), 0)


@converter("DictVectorizer", domain=ML)
def vectorise(x: Map, *, string_vocabulary: Strings = (), int64_vocabulary: Ints = ()) -> Value:
    """As in onnxruntime, the result is one row, and a key that the vocabulary lacks is ignored."""
    vocabulary = _only("keys", string_vocabulary, int64_vocabulary)
    keys, values = _entries(x)
    return _placed(values, _positions(keys, vocabulary), len(vocabulary), dtypes.zero(values.dtype))


@converter("CastMap", domain=ML)
def cast_map(
    x: Map,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: PositiveInt = 1,
) -> Value:
    keys, values = _entries(x)
    op.common_dtype(keys, among={dtypes.INT64})
    values = cast(values, to=_CAST_TO[cast_to])
    if map_form == "DENSE":
        return op.expand_dims(op.take(values, op.sort.many(keys, axis=0)[1], axis=0), 0)
    require_all(op.less_equal(0, keys), "a sparse map cannot have a negative key")
    fill = np.array("0" if cast_to == "TO_STRING" else 0, values.dtype)
    return _placed(values, op.clip(keys, -1, max_map), max_map, fill)
