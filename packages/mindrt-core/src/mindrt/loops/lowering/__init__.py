"""Turns a node, or a group of nodes, into loop nests.

`group` follows each output back to the values that fill its regions, `nest` writes the steps that compute them,
`coordinates` carries positions through the views on the way, and `axes` then merges loops.
"""

from collections.abc import Sequence
from typing import cast

from mindrt import operators as op
from mindrt.device.kernel import Declined
from mindrt.ir import KernelInfo, Node, Value, View
from mindrt.loops.description import FusionSupport, LoopNest
from mindrt.loops.lowering.axes import tidy
from mindrt.loops.lowering.coordinates import Unfit
from mindrt.loops.lowering.group import Group, Piece
from mindrt.loops.lowering.nest import Domain, write_nest


def loops_of(node: Node, support: FusionSupport) -> tuple[LoopNest, ...] | Declined:
    """The loops of a fused node or of any other, in its selected layouts. Before selection, the default ones."""
    if node.operator is op.fused:
        return cast("tuple[LoopNest, ...]", node.attributes["loops"]) or Declined("the group was not lowered to loops")
    return lower(node.inputs, node.outputs, node.info or KernelInfo.plain(node, ""), support)


def lower(
    inputs: Sequence[Value], outputs: Sequence[Value], info: KernelInfo, support: FusionSupport
) -> tuple[LoopNest, ...] | Declined:
    """The loops that compute `outputs` by the nodes between them and `inputs`, which lie in the layouts of `info`."""
    group = Group(inputs, info.input_layouts, support)
    try:
        pieces = [
            piece
            for index, (value, layout) in enumerate(zip(outputs, info.output_layouts, strict=True))
            for piece in group.pieces(index, View.dense(value.shape, layout), value)
        ]
        shares = _share_out(group, pieces)
        if not 0 < len(shares) <= support.most_nests:
            raise Unfit(f"it would take {len(shares)} loop nests")
        return tuple(
            tidy(write_nest(group, domain, share, group.pivot(share[0].value))) for domain, share in shares.items()
        )
    except Unfit as unfit:
        return Declined(str(unfit))


def _share_out(group: Group, pieces: Sequence[Piece]) -> dict[Domain, list[Piece]]:
    """The pieces of each nest. One that may run in any loops joins the first nest of its shape, to share steps."""
    shares: dict[Domain, list[Piece]] = {}
    for piece in sorted(pieces, key=lambda piece: group.pivot(piece.value) is None):
        pivot, shape = group.pivot(piece.value), piece.region.shape
        if group.support.joins_in_place and (window := group.window(piece.value)) and window.view == piece.region:
            # The device may find the two in the same memory, and drop this copy.
            domain = Domain(shape, alone=piece)
        elif pivot is None:
            domain = next((domain for domain in shares if domain.shape == shape and not domain.alone), Domain(shape))
        elif piece.value.shape != shape or len(pivot.outputs) != 1:
            raise Unfit(f"the result of {pivot.operator.name} cannot be written element by element")
        elif pivot.operator in group.support.anchors:
            domain = Domain(pivot.output.shape, anchor=pivot)
        elif "axes" in pivot.attributes:
            domain = Domain(pivot.inputs[0].shape, pivot.integers("axes"))
        else:
            raise Unfit(f"generated loops have no {pivot.operator.name}")
        shares.setdefault(domain, []).append(piece)
    return shares
