"""Python's operators on a Tensor. Each is a function of `mindrt.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Self, TypeAlias, TypeVar

from mindrt.ir import DType

SelfT = TypeVar("SelfT", bound="ArrayMethods")
Axes: TypeAlias = int | tuple[int, ...] | None


@cache
def _namespace() -> ModuleType:
    # Found by name, since `ops` is written in terms of Tensor.
    return import_module("mindrt.ops")


def _operator(name: str) -> Callable[[SelfT, object], SelfT]:
    return lambda self, other: getattr(_namespace(), name)(self, other)


def _reflected(name: str) -> Callable[[SelfT, object], SelfT]:
    return lambda self, other: getattr(_namespace(), name)(other, self)


def _comparison(name: str) -> Callable[[SelfT, object], SelfT]:
    """`tensor == None` and `tensor == "auto"` are left to Python, for which they are false."""
    compare: Callable[[SelfT, object], SelfT] = _operator(name)
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else compare(self, other)


class ArrayMethods:
    __slots__ = ()
    __array_priority__ = 100
    """Makes `array + tensor` come here, while `np.abs(tensor)` stays with NumPy."""
    __hash__ = None  # type: ignore[assignment]  # `==` gives a tensor

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")  # type: ignore[assignment]  # as in NumPy
    __getitem__ = _operator("_subscript")

    def _apply(self, name: str, *arguments: object, **keywords: object) -> Self:
        result: Self = getattr(_namespace(), name)(self, *arguments, **keywords)
        return result

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return _namespace()

    def __neg__(self) -> Self:
        return self._apply("negative")

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._apply("abs")

    def __invert__(self) -> Self:
        return self._apply("bitwise_invert")

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, element: object) -> bool:
        return bool(self._apply("equal", element).any())

    def __setitem__(self, index: object, value: object) -> None:
        raise TypeError("a Tensor cannot be changed: make a new one, with `ops.where` or `ops.concat`")

    @property
    def T(self) -> Self:
        """The axes in reverse order."""
        return self._apply("permute_dims")

    @property
    def mT(self) -> Self:
        return self._apply("matrix_transpose")

    def astype(self, dtype: DType | type | str) -> Self:
        return self._apply("astype", dtype)

    def reshape(self, *shape: object) -> Self:
        return self._apply("reshape", shape[0] if len(shape) == 1 else shape)

    def _reduce(self, name: str, axis: object, keywords: dict[str, object]) -> Self:
        # `np.sum(tensor)` comes here with `out=None` and `dtype=None`.
        return self._apply(name, axis=axis, **{key: value for key, value in keywords.items() if value is not None})

    def sum(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("sum", axis, keywords)

    def mean(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("mean", axis, keywords)

    def max(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("max", axis, keywords)

    def min(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("min", axis, keywords)

    def all(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("all", axis, keywords)

    def any(self, axis: Axes = None, **keywords: object) -> Self:
        return self._reduce("any", axis, keywords)

    def argmax(self, axis: int | None = None, **keywords: object) -> Self:
        return self._reduce("argmax", axis, keywords)

    def argmin(self, axis: int | None = None, **keywords: object) -> Self:
        return self._reduce("argmin", axis, keywords)
