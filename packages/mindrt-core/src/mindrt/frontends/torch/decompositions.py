"""The operators that Torch rewrites into others while it traces, because no converter takes them whole."""

import math
from collections.abc import Callable
from functools import cache, wraps

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase, OpOverload
from torch.utils._pytree import tree_leaves

from mindrt.frontends.torch import converters  # noqa: F401 (fills the registry)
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
    return _ATTENTION_GRADIENTS | {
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


def _attention_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Of the query, key, value and scores. The weights are computed again, so the forward pass saves none."""
    if dropout:
        return NotImplemented  # type: ignore[no-any-return]  # Torch's way to keep the operator
    dtype, groups = query.dtype, key.shape[1]
    wide = torch.promote_types(dtype, torch.float32)
    factor = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    gradient, query = gradient.to(wide), query.to(wide)
    key, value = (x.to(wide).repeat_interleave(query.shape[1] // groups, 1) for x in (key, value))
    scores = query @ key.mT * factor
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_query, of_key, of_value = of_scores @ key * factor, of_scores.mT @ query * factor, weights.mT @ gradient
    if groups != query.shape[1]:
        of_key, of_value = (x.unflatten(1, (groups, -1)).sum(2) for x in (of_key, of_value))
    # Later views were traced for the strides of Torch's kernels, which put the heads inside the positions.
    heads_inside = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (of_query, of_key, of_value))
    return tuple(x.to(dtype) for x in (*heads_inside, of_scores))


def _by_schema(target: OpOverload) -> Callable[..., object]:
    """Torch's attention kernels all take the same things, in different orders and among others."""

    def decompose(gradient: Tensor, *arguments: object, **keywords: object) -> object:
        names = [argument.name for argument in target._schema.arguments[1:]]
        given: dict[str, object] = dict(zip(names, arguments, strict=False)) | keywords
        given["attn_mask"] = given.get("attn_mask", given.get("attn_bias"))
        wanted = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
        results = _attention_gradients(gradient, *map(given.get, wanted))  # type: ignore[arg-type]  # as the schema says
        return results if results is NotImplemented else results[: len(target._schema.returns)]

    return decompose


_ATTENTION_GRADIENTS: Table = {
    target: _by_schema(target)
    for target in (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        aten._scaled_dot_product_flash_attention_backward.default,
        aten._scaled_dot_product_efficient_attention_backward.default,
        aten._scaled_dot_product_cudnn_attention_backward.default,
    )
}
