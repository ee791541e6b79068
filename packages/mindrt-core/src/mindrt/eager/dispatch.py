"""The function that a pickled Tensor names. It keeps its place and its arguments."""

from mindrt.frontends.python import eager
from mindrt.ir import Array
from mindrt.serving.tensor import Tensor


def upload(array: Array, device: str) -> Tensor:
    return eager.upload(array, device)
