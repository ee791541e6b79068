"""The operators on strings and on labels, against onnxruntime."""

import random

import numpy as np
import pytest
from onnx import TensorProto, helper

import mindrt
from tests.onnx.making import peer, single_node

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"


def words(*data):
    return np.array(data, object)


def node(kind, inputs, domain="", version=1, **attributes):
    source, feeds = single_node(kind, inputs, opset=21, symbolic=True, **attributes)
    if domain:
        source.graph.node[0].domain = domain
        source.opset_import.add(domain=domain, version=version)
    return source, feeds


def run(source, feeds):
    return list(mindrt.load(source, device_options={"native": False}).run(feeds).values())


def agree(source, feeds):
    for found, wanted in zip(run(source, feeds), peer(source, feeds), strict=True):
        if isinstance(wanted, list):
            assert found == wanted
        else:
            np.testing.assert_array_equal(found, wanted, str(source.graph.node[0]), strict=True)


TEXTS = words("The quick, brown fox's  den_2", "", " größer als  2.5 ", "a\nb")
TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#", "domain": MICROSOFT}
FLOATS = np.float32([[1.5, np.nan, -0.0], [7, 2, 1e-7]])


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Tokenizer", [TEXTS], TOKENS | {"tokenexp": "[a-zA-Z0-9_]+"}),
        ("Tokenizer", [TEXTS.reshape(2, 2)], TOKENS | {"tokenexp": r"\b\w\w+\b", "mark": 1}),
        ("Tokenizer", [TEXTS], TOKENS | {"tokenexp": r"\pL+|\d|\d\.\d", "mincharnum": 3}),
        ("Tokenizer", [TEXTS], TOKENS | {"tokenexp": "."}),
        ("Tokenizer", [TEXTS], TOKENS | {"separators": [""], "mark": 1}),
        ("Tokenizer", [TEXTS], TOKENS | {"separators": [" ", "[,']|_2"], "mincharnum": 2}),
        ("Tokenizer", [words("", " ")], TOKENS | {"separators": [" "], "mark": 1}),
        ("MurmurHash3", [words(*TEXTS, "a", "ab")], {"domain": MICROSOFT, "positive": 0}),
        ("MurmurHash3", [np.int64([[-3, 2**40]])], {"domain": MICROSOFT, "seed": -7}),
        ("MurmurHash3", [FLOATS], {"domain": MICROSOFT, "seed": 42}),
        ("StringSplit", [TEXTS[:3]], {"outputs": 2, "maxsplit": 2}),
        ("StringSplit", [TEXTS], {"outputs": 2, "delimiter": " "}),
        ("StringConcat", [TEXTS[:, None], TEXTS], {}),
        ("StringConcat", [words("a").reshape(()), words("b").reshape(())], {}),
        ("Equal", [TEXTS[:, None], TEXTS], {}),
        ("Where", [np.array([True, False, False, True]), TEXTS, words("x")], {}),
        ("Unique", [words("b", "é", "B", "b", "")], {"outputs": 4}),
        ("Unique", [words("b", "é", "B", "b", "")], {"outputs": 4, "sorted": 0}),
        ("ScatterElements", [TEXTS, np.int64([2]), words("x")], {}),
        ("Tile", [TEXTS, np.int64([2])], {"constants": [1]}),
        ("Cast", [np.float32([1.5, np.nan, -np.inf, 1e20, 0.1, -0.0, 3])], {"to": TensorProto.STRING}),
        ("Cast", [np.int64([-(2**63), 7])], {"to": TensorProto.STRING}),
        ("Cast", [np.array([True, False])], {"to": TensorProto.STRING}),
        ("Cast", [words("1e-5", "+INF", "-inf", "NaN", "3")], {"to": TensorProto.FLOAT}),
        ("Cast", [words("100.5", "-7", "9007199254740993")], {"to": TensorProto.INT64}),
        ("CategoryMapper", [TEXTS], {"domain": ML, "cats_strings": ["", "x"], "cats_int64s": [4, 5]}),
        ("CategoryMapper", [np.int64([5, 6])], {"domain": ML, "cats_strings": ["", "x"], "cats_int64s": [4, 5]}),
        ("LabelEncoder", [np.int64([1, 2, -1])], {"domain": ML, "classes_strings": ["a", "b"], "default_string": "?"}),
        (
            "LabelEncoder",
            [FLOATS],
            {"domain": ML, "version": 4, "keys_floats": [np.nan, 0.0, 7.0], "values_strings": ["a", "b", "c"]},
        ),
        ("LabelEncoder", [TEXTS], {"domain": ML, "version": 2, "keys_strings": ["a\nb"], "values_floats": [2.5]}),
        ("OneHotEncoder", [TEXTS.reshape(2, 2)], {"domain": ML, "cats_strings": ["a\nb", "", "x"]}),
        ("OneHotEncoder", [np.float32([[7.9], [2], [3]])], {"domain": ML, "cats_int64s": [7, 2]}),
        ("ZipMap", [np.eye(4, 3, dtype=np.float32)], {"domain": ML, "classlabels_strings": ["c", "a", "b"]}),
        ("ZipMap", [np.float32([1, 2])], {"domain": ML, "classlabels_int64s": [9, -1]}),
    ],
)
def test_one_node(kind, inputs, attributes):
    agree(*node(kind, inputs, **attributes))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"case_change_action": "UPPER"}, ["GRÜßE", "ÉTÉ", "THE"]),
        ({"case_change_action": "LOWER", "stopwords": ["été"]}, ["grüße", "the"]),
        ({"stopwords": ["été", "the"], "is_case_sensitive": 1}, ["Grüße", "ÉTÉ"]),
    ],
)
def test_normalising_beyond_ascii(attributes, expected):
    """onnxruntime needs a locale for this, which few machines have."""
    assert run(*node("StringNormalizer", [words("Grüße", "ÉTÉ", "the")], **attributes))[0].tolist() == expected


def test_of_equal_keys_the_last_counts():
    keys = {"keys_int64s": [3, 1, 3], "values_int64s": [10, 11, 12]}
    assert run(*node("LabelEncoder", [np.int64([3, 1, 2])], ML, 4, **keys))[0].tolist() == [12, 11, -1]


SPARSE = {"map_form": "SPARSE", "max_map": 3}


@pytest.mark.parametrize(
    ("kind", "value", "entries", "attributes", "expected"),
    [
        ("CastMap", TensorProto.FLOAT, {5: 1.5, -1: 2.5, 2: 0.25}, {}, np.float32([2.5, 0.25, 1.5])),
        ("CastMap", TensorProto.FLOAT, {3: 1.5, 1: 2.5}, SPARSE | {"cast_to": "TO_INT64"}, np.int64([0, 2, 0])),
        ("CastMap", TensorProto.STRING, {2: "1.5", 1: "2"}, SPARSE, np.float32([0, 2, 1.5])),
        ("CastMap", TensorProto.STRING, {1: "a"}, SPARSE | {"cast_to": "TO_STRING"}, words("0", "a", "0")),
        ("DictVectorizer", TensorProto.STRING, {4: "a", 9: "b"}, {"int64_vocabulary": [1, 4]}, words("", "a")),
        ("DictVectorizer", TensorProto.DOUBLE, {4: 0.1, 1: 2}, {"int64_vocabulary": [1, 4]}, np.float64([2, 0.1])),
        ("DictVectorizer", TensorProto.INT64, {}, {"int64_vocabulary": [1, 4]}, np.int64([0, 0])),
    ],
)
def test_maps_to_tensors(kind, value, entries, attributes, expected):
    """onnxruntime's Python binding can feed only the maps of floats."""
    source, _ = node(kind, [np.zeros(1)], ML, **attributes)
    declared = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(value, []))
    source.graph.input[0].type.CopyFrom(declared)
    np.testing.assert_array_equal(*run(source, {"x0": entries}), expected[None], strict=True)
    if value == TensorProto.FLOAT:
        agree(source, {"x0": entries})


@pytest.mark.parametrize("seed", range(12))
def test_counts_of_ngrams(seed):
    draw = random.Random(seed)
    grams = [sorted({tuple(draw.choices("abc", k=length)) for _ in range(6)}) for length in (1, 2, 3)]
    count, least = sum(map(len, grams)), draw.randint(1, 3)
    settings = {
        "mode": ["TF", "IDF", "TFIDF"][seed % 3],
        "min_gram_length": least,
        "max_gram_length": draw.randint(least, 3),
        "max_skip_count": draw.randint(0, 2),
        "ngram_counts": [0, len(grams[0]), len(grams[0]) + 2 * len(grams[1])],
        "ngram_indexes": list(range(count)),
        "pool_strings": [token for each in grams for gram in each for token in gram],
        "weights": [draw.randint(1, 8) / 4 for _ in range(count)],
    }
    rows = words(*draw.choices("abc#", k=3 * draw.choice([1, 2, 30]))).reshape(3, -1)
    agree(*node("TfIdfVectorizer", [rows], **settings))


def random_pattern(draw, depth=0):
    atoms = ["a", "b", "é", ".", r"\w", r"\S", r"\d", "[^a]", "[a-c1]", "[[:upper:]]", r"\pL", r"\PL", r"\x41", r"\n"]
    parts = []
    for _ in range(draw.randint(1, 3)):
        if draw.random() < 0.15:
            parts.append(draw.choice(["^", "$", r"\b", r"\A", r"\z", "(?i)", "(?s)", "(?m)"]))
            continue
        is_group = depth < 2 and draw.random() < 0.3
        branches = "|".join(random_pattern(draw, depth + 1) for _ in range(draw.randint(1, 2) * is_group))
        parts.append(f"({branches})" if is_group else draw.choice(atoms))
        parts.append(draw.choice(["", "", "", "*", "+", "?", "+?", "{2}", "{1,2}", "{0,}"]))
    return "".join(parts)


@pytest.mark.parametrize("seed", range(4))
def test_regular_expressions_mean_what_they_do_to_re2(seed):
    draw = random.Random(seed)
    texts = words(*("".join(draw.choices("aabAé1 \n", k=draw.randint(0, 6))) for _ in range(60)))
    for _ in range(20):
        pattern = random_pattern(draw)
        agree(*node("RegexFullMatch", [texts], pattern=pattern))
        agree(*node("Tokenizer", [texts], **TOKENS, tokenexp=pattern))


@pytest.mark.parametrize("pattern", [r"(?i)\W", r"(?i)[^\W]", "(?i)[[:^alpha:]]", r"(?i)\P{Lu}"])
def test_a_negated_class_that_ignores_case(pattern):
    agree(*node("RegexFullMatch", [words(*"aikKsSéÉ1 \N{KELVIN SIGN}")], pattern=pattern))


def test_no_pattern_takes_exponential_time():
    (found,) = run(*node("RegexFullMatch", [words("a" * 5000, "a" * 5000 + "b")], pattern="(a*)*(a|aa)+b"))
    assert found.tolist() == [False, True]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Tokenizer", TOKENS | {"tokenexp": "a*b"}),
        ("Tokenizer", TOKENS | {"tokenexp": "(a|c)*b"}),
        ("Tokenizer", TOKENS | {"tokenexp": "a+", "mincharnum": 2**30}),
        ("Tokenizer", TOKENS | {"separators": ["a*b"]}),
        ("RegexFullMatch", {"pattern": "((a?){1000}){10}"}),
    ],
)
def test_a_timeout_stops_a_slow_pattern(kind, attributes):
    """Each would take minutes or hours."""
    source, feeds = node(kind, [words(*["a" * 10**6] * 100)], **attributes)
    with pytest.raises(mindrt.DeadlineExceeded):
        mindrt.load(source, device_options={"native": False}).run(feeds, timeout=0.05)


def test_a_long_text_has_the_tokens_of_a_short_one():
    agree(*node("Tokenizer", [words(" ".join(TEXTS) * 100)], **TOKENS, tokenexp=r"\b\w\w+\b"))


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "[a", r"(a)\1", "(?=a)", "*a", "a**", "a{3,2}", "a{1001}", "[b-a]", "(((a{999}){999}){9})"]
)
def test_a_bad_pattern(pattern):
    with pytest.raises(mindrt.ModelError, match=r"RegexFullMatch.*cannot use the regular expression"):
        run(*node("RegexFullMatch", [TEXTS], pattern=pattern))


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "error", "message"),
    [
        ("Cast", [TEXTS], {"to": TensorProto.FLOAT}, mindrt.InputError, "The quick.*is not a number"),
        ("Cast", [words("1e30")], {"to": TensorProto.INT64}, mindrt.InputError, "int64 can hold"),
        ("OneHotEncoder", [TEXTS], {"domain": ML, "cats_strings": [""], "zeros": 0}, mindrt.InputError, "none of the"),
        ("OneHotEncoder", [TEXTS], {"domain": ML, "cats_int64s": [1]}, mindrt.ModelError, "the keys are int64"),
        ("ZipMap", [FLOATS], {"domain": ML, "classlabels_int64s": [1]}, mindrt.InputError, "each of 1 labels"),
        ("Add", [TEXTS, TEXTS], {}, mindrt.ModelError, "expected numbers, not string"),
        ("StringConcat", [FLOATS, FLOATS], {}, mindrt.ModelError, "expected strings, not float32"),
    ],
)
def test_what_does_not_fit(kind, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run(*node(kind, inputs, **attributes))


@pytest.mark.parametrize("count", [1, 37])
def test_looking_numbers_up_in_native_code(count):
    keys = [*np.random.default_rng(count).permutation(count) * 2.0, np.nan]
    x = np.float32([*range(-2, 2 * count + 2), np.nan, np.inf, -np.inf, -0.0])
    source, feeds = node("LabelEncoder", [x], ML, 4, keys_floats=keys, values_int64s=range(count + 1))
    loaded = mindrt.load(source)
    np.testing.assert_array_equal(loaded.run(feeds)["y0"], *peer(source, feeds), strict=True)
    assert "numpy" not in loaded.explain()
