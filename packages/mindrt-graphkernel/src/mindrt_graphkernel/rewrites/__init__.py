"""The passes before kernel selection, which make a graph smaller and give backends whole operators to choose for."""

from mindrt_graphkernel.rewrites.activations import ACTIVATIONS
from mindrt_graphkernel.rewrites.attention import ATTENTION
from mindrt_graphkernel.rewrites.folding import FOLDS
from mindrt_graphkernel.rewrites.matching import Rules
from mindrt_graphkernel.rewrites.normalisation import NORMALISATIONS
from mindrt_graphkernel.rewrites.siblings import merge_sibling_products
from mindrt_graphkernel.rewrites.simplification import SIMPLIFICATIONS

__all__ = ["merge_sibling_products", "recognise", "refine"]

recognise = Rules(SIMPLIFICATIONS, ACTIVATIONS, NORMALISATIONS).apply
refine = Rules(SIMPLIFICATIONS, ATTENTION, FOLDS).apply
"""A second pass, since these rules need to know how many readers a value has once the first has dropped some."""
