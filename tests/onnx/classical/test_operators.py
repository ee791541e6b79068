"""Linear models, support vector machines and the preparation of features, against onnxruntime."""

import numpy as np
import pytest

import mindrt
from tests.onnx.classical.making import one_node
from tests.onnx.making import assert_same, peer, run, single_node

RANDOM = np.random.default_rng(0)
X = np.concatenate([RANDOM.standard_normal((9, 3)), [[0, 0, 0], [-1, -2, -3]]]).astype(np.float32)
WHOLE = (3 * X).astype(np.int64)
HOLED = np.where(X > 0.5, np.nan, X)


def some(count):
    return RANDOM.standard_normal(count).tolist()


def machine(counts, kernel):
    pairs = len(counts) * (len(counts) - 1) // 2
    return {
        "vectors_per_class": counts,
        "support_vectors": some(3 * sum(counts)),
        "coefficients": some((len(counts) - 1) * sum(counts)),
        "rho": some(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }


VECTORS = {"n_supports": 4, "support_vectors": some(12), "coefficients": some(4), "kernel_params": [0.3, 0.5, 2.0]}
THREE = {"classlabels_ints": [0, 1, 2]}
NODES = [
    ("Scaler", [X], {"offset": some(3), "scale": some(3)}),
    ("Scaler", [WHOLE[0]], {"offset": [0.5], "scale": [2.0]}),
    *(("Normalizer", [x], {"norm": norm}) for x, norm in ((X, "MAX"), (WHOLE, "L1"), (X[0].astype(float), "L2"))),
    ("Imputer", [HOLED], {"imputed_value_floats": some(3), "replaced_value_float": np.nan}),
    ("Imputer", [WHOLE], {"imputed_value_int64s": [7], "replaced_value_int64": 0}),
    ("Binarizer", [X], {"threshold": -1.0}),
    ("ArrayFeatureExtractor", [X, np.array([2, 0])], {}),
    ("ArrayFeatureExtractor", [np.array(["a", "b"], object), np.array([1, 1, 0])], {}),
    ("FeatureVectorizer", [X, X, X], {"inputdimensions": [3, 2, 4]}),
    ("LinearRegressor", [X], {"coefficients": some(6), "intercepts": some(2), "targets": 2}),
    ("LinearRegressor", [X], {"coefficients": some(3)}),
    ("LinearClassifier", [X], {"coefficients": some(3), "intercepts": [0.2], "classlabels_strings": ["no", "yes"]}),
    (
        "LinearClassifier",
        [WHOLE],
        {"coefficients": some(9), "intercepts": some(3), "classlabels_ints": [4, 5, 9], "post_transform": "LOGISTIC"},
    ),
    ("SVMRegressor", [X], {"coefficients": some(3), "rho": [0.5], "kernel_params": [0.0, 0.0, 0.0]}),
    ("SVMRegressor", [X], {**VECTORS, "rho": [0.5], "kernel_type": "SIGMOID"}),
    ("SVMRegressor", [X], {**VECTORS, "rho": [0.1], "kernel_type": "RBF", "one_class": 1}),
    ("SVMClassifier", [X], {**machine([2, 3], "POLY"), "classlabels_ints": [3, 8]}),
    ("SVMClassifier", [X], {**machine([2, 1, 3, 2], "LINEAR"), "classlabels_strings": list("abcd")}),
    ("SVMClassifier", [X], {**machine([2, 1, 3], "RBF"), **THREE, "prob_a": some(3), "prob_b": some(3)}),
    ("SVMClassifier", [X], {"coefficients": some(9), "rho": [0.1], **THREE, "kernel_params": [0.0] * 3}),
]


@pytest.mark.parametrize(("kind", "inputs", "attributes"), NODES, ids=[kind for kind, *_ in NODES])
@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_operator_agrees_with_onnxruntime(kind, inputs, attributes, native):
    source, feeds = one_node(kind, *inputs, outputs=1 + kind.endswith("Classifier"), **attributes)
    assert_same(run(source, feeds, device_options={"native": native}), peer(source, feeds))


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("Scaler", {"offset": some(2)}, "2 offsets"),
        ("Imputer", {"imputed_value_int64s": [1]}, "no imputed values"),
        ("LinearRegressor", {"coefficients": some(5), "targets": 2}, "do not make 2 rows"),
        ("LinearClassifier", {"coefficients": some(6)}, "class labels"),
        ("SVMClassifier", {**machine([2, 3], "RBF"), "classlabels_ints": [1, 2, 3]}, "a count for each"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(kind, attributes, message):
    with pytest.raises(mindrt.MindrtError, match=message):
        mindrt.load(one_node(kind, X, **attributes)[0])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances_between_rows(metric):
    a, b = np.float32([[1000, 1000.5], [0, -2], [3, 4]]), np.float32([[1000, 1000.25], [3, 4]])
    source, feeds = single_node("CDist", [a, b], opset=18, symbolic=True, domain="com.microsoft", metric=metric)
    source.opset_import.add(domain="com.microsoft", version=1)
    squares = ((a[:, None] - b) ** 2).sum(axis=2)
    assert_same(
        run(source, feeds, device_options={"native": False}), [squares**0.5 if metric == "euclidean" else squares]
    )
