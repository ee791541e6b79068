"""The operators that Torch rewrites into others while it traces, because no converter takes them whole."""

from collections.abc import Callable
from functools import cache, wraps

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase, OpOverload
from torch.utils._pytree import tree_leaves

from mindrt.frontends.torch import converters  # noqa: F401 (fills the registry)
from mindrt.frontends.torch.gradients import GRADIENTS
from mindrt.frontends.torch.registry import converter_for
from mindrt.frontends.torch.tensors import IR_DTYPES

Table = dict[OperatorBase, Callable[..., object]]
Tensor = torch.Tensor

aten = torch.ops.aten

_BEYOND_THE_CORE = (
    "_addmm_activation", "_batch_norm_with_update_functional", "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional", "as_strided_copy", "batch_norm_backward", "dist",
    "grid_sampler_2d", "linalg_vector_norm", "narrow_copy", "native_batch_norm", "permute_copy",
    "rrelu_with_noise_backward", "std", "std_mean", "tril_indices", "triu_indices", "unbind_copy", "upsample_bicubic2d",
    "upsample_bilinear2d", "upsample_trilinear3d", "view_copy",
)  # fmt: skip
"""Torch has these decompositions too, but leaves them out of its core set."""

_KEPT_WHOLE = {
    "aten.scaled_dot_product_attention.default",
    "aten.lstm.input",
    "aten.gru.input",
    "aten.rnn_tanh.input",
    "aten.rnn_relu.input",
}
"""Composites that an exported program can keep. `torch.compile` takes them apart before any backend sees them."""


def draws_random_numbers(target: object) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


@cache
def for_compiling() -> Table:
    extra = get_decompositions([getattr(aten, name) for name in _BEYOND_THE_CORE])
    return GRADIENTS | {
        target: _for_plain_dtypes(decompose)
        for target, decompose in (_core_aten_decompositions_post_autograd() | extra).items()
        if isinstance(target, OpOverload)
        and not (converter_for(str(target)) or draws_random_numbers(target) or target._schema.is_mutable)
    }


def for_exporting() -> Table:
    """Export keeps every composite that the table does not name."""
    composites = {
        target: decompose
        for target, decompose in torch.export.default_decompositions().materialize().items()
        if isinstance(target, OpOverload) and target._can_decompose() and str(target) not in _KEPT_WHOLE
    }
    return for_compiling() | composites


def _for_plain_dtypes(decompose: Callable[..., object]) -> Callable[..., object]:
    """Leave an operator on complex numbers whole, since each of its pieces would be an opaque node."""

    @wraps(decompose)
    def guarded(*arguments: object, **keywords: object) -> object:
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
        return decompose(*arguments, **keywords) if all(x.dtype in IR_DTYPES for x in tensors) else NotImplemented

    return guarded
