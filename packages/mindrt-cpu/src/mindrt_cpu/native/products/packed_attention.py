"""Attention on sentences that lie one after another, by the kernels for a padded batch.

The work is split as if each sentence had the full length. A chunk then reads its sentence's bounds, and takes those for
its own sizes and offsets. One that lies wholly in the padding ends there.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import cast

from mindrt.backend import Dim
from mindrt_cpu.native.codegen import Value, clamp, minimum
from mindrt_cpu.native.loops.steps import Epilogue
from mindrt_cpu.native.products import thin_attention
from mindrt_cpu.native.products.attention import Attention, _Lanes
from mindrt_cpu.native.products.running_softmax import PartialSoftmaxes
from mindrt_cpu.native.products.thin_attention import ThinAttention
from mindrt_cpu.native.program import Description, KernelCode, Passed, View
from mindrt_cpu.native.site import Operand, Recipe, Site


@dataclass(frozen=True)
class _PackedEpilogue(Epilogue):
    """Takes positions within the sentence whose first token is `first`."""

    first: Dim

    def prefetch(self, k: KernelCode, position: Sequence[Value]) -> None:
        super().prefetch(k, self._packed(k, position))

    def finish(self, k: KernelCode, position: Sequence[Value], results: Value, count: Value | None) -> None:
        super().finish(k, self._packed(k, position), results, count)

    def _packed(self, k: KernelCode, position: Sequence[Value]) -> list[Value]:
        _, head, query, column = position
        return [k.index(0), head, k.size(self.first) + query, column]


@dataclass(frozen=True)
class _Sentences:
    starts: View
    tokens: Dim
    packs_queries: bool

    def enter(self, k: KernelCode, attention: Attention, sentence: Value) -> Value:
        """Make `attention` that of one sentence from here on, and give the number of its queries."""
        first, last = (clamp(self.starts.at(k, sentence + it).load(), 0, k.size(self.tokens)) for it in (0, 1))
        count = clamp(last - first, 0, k.size(attention.keys))
        k.rebind(attention.keys, count)
        for view in (attention.key, attention.value, *[attention.query] * self.packs_queries):
            k.rebind(view.offset, k.size(view.offset) + first * k.stride(view.strides[2]))
        if not isinstance(attention.epilogue, _PackedEpilogue):
            return k.size(attention.queries)
        k.rebind(attention.epilogue.first, first)
        return count


@dataclass(frozen=True, kw_only=True)
class PackedAttention(Attention):
    sentences: _Sentences

    def _split(self, k: KernelCode) -> tuple[_Lanes, PartialSoftmaxes]:
        chunk, partials = super()._split(k)
        lanes = self.sentences.enter(k, self, chunk.batch) * chunk.group - chunk.first
        with k.when(lanes <= 0):
            k.give()
        return replace(chunk, count=minimum(chunk.count, lanes)), partials


@dataclass(frozen=True)
class PackedThinAttention(ThinAttention):
    sentences: _Sentences

    def _enter(self, k: KernelCode, batch: Value) -> Value:
        return self.sentences.enter(k, self.whole, batch)


def _as_padded(site: Site) -> Site:
    """The site of a padded batch, each of whose sentences begins at the first token."""
    query, key, value, starts, *masks = site.operands
    length = cast("Dim", site.attributes["length"])

    def padded(x: Operand) -> Operand:
        return x.restrided((starts.shape[0] - 1, x.shape[1], length, x.shape[3]), (0, *x.strides[1:]))

    twin = copy(site)
    twin.operands = [padded(query) if site.attributes["packs_queries"] else query, padded(key), padded(value), *masks]
    return twin


def _for_sentences(description: Description, sentences: _Sentences) -> Description:
    whole = description.whole if isinstance(description, ThinAttention) else cast("Attention", description)
    query, key, value = (replace(it, offset=Passed(it.offset)) for it in (whole.query, whole.key, whole.value))
    epilogue = _PackedEpilogue(whole.epilogue.body, Passed(0)) if sentences.packs_queries else whole.epilogue
    whole = replace(whole, keys=Passed(whole.keys), query=query, key=key, value=value, epilogue=epilogue)
    if isinstance(description, ThinAttention):
        return PackedThinAttention(whole, sentences)
    return PackedAttention(**vars(whole), sentences=sentences)


def _describe(site: Site) -> list[Description]:
    _, key, _, starts, *_ = site.operands
    sentences = _Sentences(starts.view, key.shape[2], bool(site.attributes["packs_queries"]))
    return [_for_sentences(it, sentences) for it in thin_attention.RECIPE.describe(_as_padded(site))]


RECIPE = Recipe(_describe, lambda site: thin_attention.RECIPE.unless(_as_padded(site)))
PAIRED_RECIPE = Recipe(_describe, lambda site: thin_attention.PAIRED_RECIPE.unless(_as_padded(site)))
