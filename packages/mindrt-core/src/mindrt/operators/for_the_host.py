"""The families of operators that `mindrt.operators` imports only when one of them is first named."""

# ruff: noqa: F403 (one flat namespace over the families)

from mindrt.ir.vocabulary import Vocabulary as Vocabulary
from mindrt.operators import patterns as patterns
from mindrt.operators.boxes import *
from mindrt.operators.images import *
from mindrt.operators.small_numbers import *
from mindrt.operators.text import *
