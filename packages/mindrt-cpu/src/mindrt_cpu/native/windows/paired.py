"""A convolution on the processor's dot product of bfloat16, as `precision="bfloat16"` asks."""

from __future__ import annotations

from typing import cast

from mindrt.backend import dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import BFLOAT16
from mindrt_cpu.native.products.pairs import why_no_pairs
from mindrt_cpu.native.program import Description
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.windows import methods
from mindrt_cpu.native.windows.costs import GAIN_OVER_PAIRS, choose_tilings
from mindrt_cpu.native.windows.problem import setting, window_of
from mindrt_cpu.native.windows.turning import describe_windows


def _describe(site: Site) -> list[Description]:
    return describe_windows(site, lambda problem: [methods.direct(problem, BFLOAT16)])


def _objection(site: Site) -> str | None:
    if reason := why_no_pairs(site.packer.compiler) or methods.RECIPE.unless(site):
        return reason
    groups = cast("int", site.attributes["groups"])
    filters = site.shape[1] // groups
    channels = site.operands[0].shape[1] // groups
    taps = dims.product(window_of(site))
    if dims.at_most(filters, methods.FEW_FILTERS) or methods.is_small(groups, filters, channels, taps):
        return "groups with so few channels or filters gain nothing from bfloat16"
    if groups == 1 and _is_faster_by_winograd(site):
        return "Winograd's method is faster, and needs float32"
    return None


def _is_faster_by_winograd(site: Site) -> bool:
    weights = site.operands[1]
    is_plain = site.operator is op.convolution and set(setting(site, "strides")) == {1}
    if not (is_plain and weights.is_constant and site.options.device_options.get("winograd", True)):
        return False
    batch, _, *counts = site.shape
    dilations = setting(site, "dilations")
    return choose_tilings(weights.constant().shape, batch, tuple(counts), dilations, GAIN_OVER_PAIRS) is not None


RECIPE = Recipe(_describe, _objection)
