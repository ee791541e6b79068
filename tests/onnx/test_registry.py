"""The converters' signatures against ONNX's schemas, and the page that lists them."""

import inspect

import numpy as np
import pytest
from onnx import defs, helper

from mindrt import ModelError
from mindrt.frontends.onnx.limits import NEWEST_OPSET
from mindrt.frontends.onnx.registry import Converter
from mindrt.ir import Array
from tests.onnx import operator_table

STRING_ATTRIBUTES = {"value_string", "value_strings", "pool_strings"}
SYNONYMS = {"bilinear": "linear"}


@pytest.mark.skipif(defs.onnx_opset_version() < NEWEST_OPSET, reason="the installed onnx lacks the newest schemas")
def test_the_page_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run `python -m tests.onnx.operator_table`"


def disagreements(converter, schema):
    parameters = inspect.signature(converter.build).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        taken = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
        if taken < schema.max_input:
            yield f"takes {taken} of {schema.max_input} inputs"
    for name, attribute in schema.attributes.items():
        if name not in parameters:
            if inspect.Parameter.VAR_KEYWORD not in kinds and name not in STRING_ATTRIBUTES:
                yield f"lacks {name}"
            continue
        default = parameters[name].default
        if default is inspect.Parameter.empty and not attribute.required:
            yield f"requires {name}"
        if attribute.default_value.type and isinstance(default, int | float | str):
            expected = helper.get_attribute_value(attribute.default_value)
            if isinstance(expected, bytes):
                expected = SYNONYMS.get(expected.decode(), expected.decode())
            if default != (pytest.approx(expected) if isinstance(expected, float) else expected):
                yield f"has the default {default!r} for {name}, not {expected!r}"


def test_converters_take_what_each_opsets_schema_declares():
    found = {
        f"{name}-{defs.get_schema(name, opset).since_version} {disagreement}"
        for name in operator_table.names()
        for opset, definition in operator_table.definitions(name).items()
        if isinstance(definition, Converter)
        for disagreement in disagreements(definition, defs.get_schema(name, opset))
    }
    assert not found, "\n".join(sorted(found))


def test_an_operator_is_supported_in_all_its_opsets_or_in_none():
    for name in operator_table.names():
        assert len({definition is None for definition in operator_table.definitions(name).values()}) <= 1, name


def test_a_tensor_attribute_fits_its_annotation_under_any_numpy():
    def build(*, value: Array, other: Array | None = None): ...

    tensors = {"value": np.zeros(2), "other": np.ones(1)}
    keywords = Converter("", "Some", build).keywords("here", tensors, opset=18, outputs=1)
    assert all(keywords[name] is tensor for name, tensor in tensors.items())
    with pytest.raises(ModelError, match="'value' cannot be of type int"):
        Converter("", "Some", build).keywords("here", {"value": 1}, opset=18, outputs=1)
