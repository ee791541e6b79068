"""scikit-learn's pipelines on text and categories, as skl2onnx writes them, against scikit-learn's own predictions."""

import numpy as np
import pytest

import mindrt

pytestmark = pytest.mark.slow
skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import DictionaryType, FloatTensorType, Int64TensorType, StringTensorType  # noqa: E402
from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.ensemble import RandomForestClassifier  # noqa: E402
from sklearn.feature_extraction import DictVectorizer  # noqa: E402
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer  # noqa: E402
from sklearn.impute import SimpleImputer  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402
from sklearn.multioutput import MultiOutputClassifier  # noqa: E402
from sklearn.naive_bayes import MultinomialNB  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler  # noqa: E402

WORDS = ["The", "cat", "sat", "on", "a", "mat", "Dogs", "bark", "at", "night", "rain", "falls", "42", "it's", "x_y"]
TOPICS = np.array(["pets", "weather", "other"], object)
COLOURS = ["red", "green", "blue", "", "grün"]


def texts(seed, count, words=WORDS):
    random = np.random.default_rng(seed)
    return np.array([", ".join(random.choice(words, random.integers(0, 12))) for _ in range(count)], object)


def labels(count):
    return np.random.default_rng(0).choice(TOPICS, count)


def loaded(pipeline, *inputs, **settings):
    return mindrt.load(skl2onnx.convert_sklearn(pipeline, initial_types=list(inputs), **settings))


def check_classifier(model, feeds, pipeline, x):
    """Three runs, since a repeated one takes a shorter way."""
    for _ in range(3):
        found, maps = model.run(feeds).values()
        assert found.tolist() == pipeline.predict(x).tolist()
        assert all(list(each) == pipeline.classes_.tolist() for each in maps)
        np.testing.assert_allclose([list(each.values()) for each in maps], pipeline.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize(
    "vectoriser",
    [
        TfidfVectorizer(),
        TfidfVectorizer(ngram_range=(1, 3), sublinear_tf=False, norm="l1", token_pattern=r"\b\w+\b"),
        CountVectorizer(binary=True, ngram_range=(2, 2), lowercase=False, token_pattern=r"[A-Za-z']+|\d+"),
    ],
)
@pytest.mark.parametrize("classifier", [LogisticRegression, MultinomialNB])
def test_classifying_text(vectoriser, classifier):
    pipeline = make_pipeline(vectoriser, classifier()).fit(texts(0, 200), labels(200))
    model = loaded(pipeline, ("text", StringTensorType([None, 1])))
    for x in (texts(1, 50, [*WORDS, "unseen"]), np.array([""], object)):
        check_classifier(model, {"text": x[:, None]}, pipeline, x)


@pytest.mark.parametrize("classifier", [LogisticRegression(), RandomForestClassifier(10, random_state=0)])
def test_categories_beside_numbers_that_may_be_missing(classifier):
    def table(seed, colours):
        random = np.random.default_rng(seed)
        numbers = random.standard_normal((200, 2), np.float32)
        numbers[random.random(numbers.shape) < 0.1] = np.nan
        columns = (
            random.choice(np.array(colours, object), (200, 2)),
            random.integers(0, len(colours), (200, 1)),
            numbers,
        )
        return dict(zip(("colours", "sizes", "numbers"), columns, strict=True)), np.hstack(columns, dtype=object)

    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), [0]),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [1]),
        (OneHotEncoder(handle_unknown="ignore"), [2]),
        (make_pipeline(SimpleImputer(), StandardScaler()), [3, 4]),
    )
    pipeline = make_pipeline(columns, classifier).fit(table(0, COLOURS)[1], labels(200))
    types = StringTensorType([None, 2]), Int64TensorType([None, 1]), FloatTensorType([None, 2])
    feeds, x = table(1, [*COLOURS, "unseen"])
    check_classifier(loaded(pipeline, *zip(feeds, types, strict=True)), feeds, pipeline, x)


def test_features_in_a_dict():
    random = np.random.default_rng(0)
    rows = [{str(word): random.random() for word in random.choice(WORDS, 4)} for _ in range(100)]
    pipeline = make_pipeline(DictVectorizer(sparse=False), LogisticRegression()).fit(rows, labels(100))
    model = loaded(pipeline, ("row", DictionaryType(StringTensorType([1]), FloatTensorType([1]))))
    for row in (*rows[:3], {"unseen": 1.0}):
        check_classifier(model, {"row": row}, pipeline, [row])


def test_several_outputs_come_as_a_sequence():
    x = np.random.default_rng(0).standard_normal((100, 4), np.float32)
    fitted = MultiOutputClassifier(LogisticRegression()).fit(
        x, np.stack([x[:, 0] > 0, np.digitize(x[:, 1], [-1, 1])], 1)
    )
    model = loaded(fitted, ("x", FloatTensorType([None, 4])), options={"zipmap": False})
    found, chances = model.run({"x": x}).values()
    np.testing.assert_array_equal(found, fitted.predict(x))
    for ours, theirs in zip(chances, fitted.predict_proba(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
