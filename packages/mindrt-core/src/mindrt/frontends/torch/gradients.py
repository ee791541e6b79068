"""Gradients of the layers that Torch runs as one kernel, written with its simpler operators.

Torch's own read scratch memory that only its forward kernels fill. These compute again what they need.
"""

import math
from collections.abc import Callable

import torch
from torch._ops import OperatorBase, OpOverload

Tensor = torch.Tensor

aten = torch.ops.aten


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


def _lstm_gradients(
    x: Tensor,
    entry: Tensor,
    recurrence: Tensor,
    entry_bias: Tensor,
    recurrent_bias: Tensor,
    first_hidden: Tensor,
    first_cell: Tensor,
    outputs: Tensor,
    last_hidden: Tensor,
    last_cell: Tensor,
    of_outputs: Tensor | None,
    of_last_hidden: Tensor | None,
    of_last_cell: Tensor | None,
    reverse: bool,
    mode: int,
    size: int,
    layers: int,
    has_biases: bool,
    *settings: object,
) -> tuple[Tensor, ...]:
    """Of one direction of one layer: of its input, its four weights and its two initial states."""
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    steps, batch = x.shape[:2]

    def in_step_order(sequence: Tensor) -> Tensor:
        return (sequence.flip(0) if reverse else sequence).to(wide)

    def as_state(state: Tensor | None) -> Tensor:
        return x.new_zeros(batch, size, dtype=wide) if state is None else state.reshape(batch, size).to(wide)

    entry, recurrence = entry.to(wide), recurrence.to(wide)
    inputs = in_step_order(x)
    earlier = torch.cat([as_state(first_hidden)[None], in_step_order(outputs)[:-1]])
    gates = inputs @ entry.T + earlier @ recurrence.T
    if has_biases:
        gates = gates + entry_bias + recurrent_bias
    admit, forget, _, emit = gates.sigmoid().chunk(4, -1)
    candidate = gates.chunk(4, -1)[2].tanh()
    cells = [as_state(first_cell)]
    for step in range(steps):
        cells.append(forget[step] * cells[-1] + admit[step] * candidate[step])
    history = torch.stack(cells)
    squashed = history[1:].tanh()

    # The slopes of all steps at once: of the hidden state in the cell, and of the cell or hidden state in each gate.
    through_cell = emit * (1 - squashed * squashed)
    slopes = torch.cat(
        [
            candidate * admit * (1 - admit),
            history[:-1] * forget * (1 - forget),
            admit * (1 - candidate * candidate),
            squashed * emit * (1 - emit),
        ],
        -1,
    )
    from_above = None if of_outputs is None else in_step_order(of_outputs)
    of_hidden, of_cell = as_state(of_last_hidden), as_state(of_last_cell)
    of_steps = []
    for step in reversed(range(steps)):
        if from_above is not None:
            of_hidden = of_hidden + from_above[step]
        of_cell = of_cell + of_hidden * through_cell[step]
        of_steps.append(torch.cat([of_cell, of_cell, of_cell, of_hidden], -1) * slopes[step])
        of_hidden = of_steps[-1] @ recurrence
        of_cell = of_cell * forget[step]

    of_gates = torch.stack(of_steps[::-1])
    by_gate = of_gates.flatten(0, 1).T
    of_bias = of_gates.sum((0, 1)) if has_biases else torch.zeros_like(entry_bias)
    gradients = (
        in_step_order(of_gates @ entry),
        by_gate @ inputs.flatten(0, 1),
        by_gate @ earlier.flatten(0, 1),
        of_bias,
        of_bias.clone(),
        of_hidden.reshape(first_hidden.shape),
        of_cell.reshape(first_cell.shape),
    )
    return tuple(gradient.to(dtype) for gradient in gradients)


GRADIENTS: dict[OperatorBase, Callable[..., object]] = {
    target: _by_schema(target)
    for target in (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        aten._scaled_dot_product_flash_attention_backward.default,
        aten._scaled_dot_product_efficient_attention_backward.default,
        aten._scaled_dot_product_cudnn_attention_backward.default,
    )
}
GRADIENTS[aten.mkldnn_rnn_layer_backward.default] = _lstm_gradients
