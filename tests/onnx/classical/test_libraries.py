"""Models exported from scikit-learn, XGBoost and LightGBM give their own library's predictions."""

from importlib import import_module

import numpy as np
import pytest

import mindrt
from mindrt.compat.onnxruntime import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FEATURES = 6
NAMES = np.array(["ash", "birch", "cedar"], object)


def data(kind, *, holes=False):
    """Features on a grid of quarters, and targets for them."""
    random = np.random.default_rng(0)
    x = (np.round(4 * random.standard_normal((400, FEATURES))) / 4).astype(np.float32)
    level = x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * random.standard_normal(len(x))
    if holes:
        x[random.random(x.shape) < 0.1] = np.nan
    classes = np.digitize(level, [-0.5, 0.5])
    return x, {"value": level, "two": (level > 0).astype(int), "three": classes, "names": NAMES[classes]}[kind]


def trials(x, source):
    """The rows, and copies in which one feature lies on a threshold of the model's, or just beside it."""
    random = np.random.default_rng(1)
    copies = [x]
    for node in source.graph.node:
        lists = {each.name: each for each in node.attribute}
        if "nodes_values" in lists:
            branches = np.flatnonzero([mode != b"LEAF" for mode in lists["nodes_modes"].strings])
            chosen = random.choice(branches, len(x))
            splits = np.float32(lists["nodes_values"].floats)[chosen]
            for values in (splits, *(np.nextafter(splits, np.float32(way)) for way in (-np.inf, np.inf))):
                copies.append(x.copy())
                columns = np.array(lists["nodes_featureids"].ints)[chosen]
                # LightGBM reads what is within 1e-35 of 0 as 0, which its exported trees do not say.
                is_ordinary = (np.abs(values) > 1e-34) & (np.abs(values) < 1e30)
                copies[-1][np.arange(len(x)), columns] = np.where(is_ordinary, values, 0)
    return np.concatenate(copies)


def assert_predicts_alike(estimator, source, rows, feeds=None):
    model = mindrt.load(source)
    assert ("native tree_votes" in model.explain()) == any("TreeEnsemble" in it for it in model.signature.operators)
    first, *others = model.run(feeds or dict.fromkeys(model.inputs, rows)).values()
    expected = estimator.predict(rows)
    if not hasattr(estimator, "classes_"):
        np.testing.assert_allclose(first.reshape(expected.shape), expected, rtol=1e-4, atol=1e-4)
        return
    is_clear = np.ones(len(rows), bool)
    if hasattr(estimator, "predict_proba"):
        chances = estimator.predict_proba(rows)
        given = [[row[label] for label in estimator.classes_] for row in others[0]] if type(others[0]) is list else None
        np.testing.assert_allclose(given or others[0], chances, atol=1e-4)
        is_clear = np.diff(np.sort(chances)[:, -2:])[:, 0] > 1e-5
    assert is_clear.mean() > 0.8
    np.testing.assert_array_equal(first[is_clear], expected[is_clear])


def estimator_of(name, **settings):
    module, _, kind = name.rpartition(".")
    return getattr(import_module(f"sklearn.{module}"), kind)(**settings)


FEW = {"n_estimators": 15, "random_state": 0}
SCIKIT_LEARN = [
    ("three", ["preprocessing.StandardScaler"], "linear_model.LogisticRegression", {}),
    ("two", ["preprocessing.Binarizer", "preprocessing.Normalizer"], "linear_model.LogisticRegression", {}),
    ("value", ["impute.SimpleImputer", "preprocessing.RobustScaler"], "linear_model.Ridge", {}),
    ("three", [], "svm.LinearSVC", {}),
    ("two", ["preprocessing.StandardScaler"], "svm.SVC", {"probability": True, "random_state": 0}),
    ("names", [], "svm.SVC", {"probability": True, "random_state": 0}),
    ("three", [], "svm.NuSVC", {"kernel": "poly"}),
    ("value", ["feature_selection.SelectKBest"], "svm.SVR", {}),
    ("value", [], "svm.OneClassSVM", {}),
    ("names", [], "tree.DecisionTreeClassifier", {"random_state": 0}),
    ("two", [], "ensemble.RandomForestClassifier", FEW),
    ("three", [], "ensemble.ExtraTreesClassifier", FEW),
    ("value", [], "ensemble.RandomForestRegressor", FEW),
    ("two", [], "ensemble.GradientBoostingClassifier", FEW),
    ("three", [], "ensemble.GradientBoostingClassifier", FEW),
    ("value", [], "ensemble.IsolationForest", {"n_estimators": 4, "random_state": 0}),
]


@pytest.mark.parametrize(("kind", "steps", "name", "settings"), SCIKIT_LEARN)
def test_scikit_learn(kind, steps, name, settings):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.pipeline import make_pipeline

    x, y = data(kind, holes="impute.SimpleImputer" in steps)
    last = estimator_of(name, **settings)
    pipeline = (make_pipeline(*map(estimator_of, steps), last) if steps else last).fit(x, y)
    source = skl2onnx.to_onnx(pipeline, x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    assert_predicts_alike(pipeline, source, trials(x, source))


def test_a_pipeline_of_numbers_categories_and_text():
    skl2onnx = pytest.importorskip("skl2onnx")
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    x, y = data("names")
    words = np.array(["red fox", "old oak tree", "blue sky", "the red oak"], object)
    rows = np.stack([NAMES[np.digitize(x[:, 0], [-1, 1])], words[np.digitize(x[:, 2], [-1, 0, 1])]], axis=1)
    encoders = make_column_transformer(
        (estimator_of("preprocessing.OneHotEncoder", handle_unknown="ignore"), [0]),
        (estimator_of("feature_extraction.text.TfidfVectorizer"), 1),
    )
    pipeline = make_pipeline(encoders, estimator_of("linear_model.LogisticRegression")).fit(rows, y)
    source = skl2onnx.convert_sklearn(pipeline, initial_types=[("rows", StringTensorType([None, 2]))])
    rows[0] = "elm", "an unseen oak"
    assert_predicts_alike(pipeline, source, rows)
    described = InferenceSession(source.SerializeToString()).get_outputs()
    assert [each.type for each in described] == ["tensor(string)", "seq(map(string,tensor(float)))"]


@pytest.mark.parametrize("kind", ["value", "two", "three"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library, kind):
    onnxmltools, module = pytest.importorskip("onnxmltools"), pytest.importorskip(library)
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = data(kind, holes=True)
    name = {"xgboost": "XGB", "lightgbm": "LGBM"}[library] + ("Regressor" if kind == "value" else "Classifier")
    estimator = getattr(module, name)(n_estimators=30, n_jobs=1, verbosity=0).fit(x, y)
    convert = getattr(onnxmltools, f"convert_{library}")
    source = convert(estimator, initial_types=[("x", FloatTensorType([None, FEATURES]))])
    assert_predicts_alike(estimator, source, trials(x, source))


def test_lightgbms_categories():
    onnxmltools, lightgbm = pytest.importorskip("onnxmltools"), pytest.importorskip("lightgbm")
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = data("value")
    x[:, 2] = np.clip(np.round(3 * x[:, 2]), -5, 5) * 7 % 11
    estimator = lightgbm.LGBMRegressor(n_estimators=10, n_jobs=1, verbosity=0, min_data_per_group=5)
    estimator.fit(x, y, categorical_feature=[2])
    source = onnxmltools.convert_lightgbm(estimator, initial_types=[("x", FloatTensorType([None, FEATURES]))])
    assert b"BRANCH_EQ" in source.SerializeToString()
    assert_predicts_alike(estimator, source, x)
