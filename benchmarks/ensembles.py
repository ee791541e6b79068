"""Trains the zoo's ensembles of trees, with default settings: `python -m benchmarks.ensembles RECIPE FILE`."""

import sys

import numpy as np
import onnx

FEATURES = 30


def examples(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, as the benchmark feeds them, and a noisy target in which they interact."""
    random = np.random.default_rng(0)
    x = random.standard_normal((count, FEATURES), dtype=np.float32)
    hidden = np.tanh(x @ random.standard_normal((FEATURES, 8)) / 3)
    return x, hidden.sum(axis=1) + x[:, 0] * x[:, 1] + 0.3 * random.standard_normal(count)


def forest() -> onnx.ModelProto:
    """100 trees, grown until their leaves are pure."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestRegressor

    x, y = examples(2000)
    return to_onnx(RandomForestRegressor(100, random_state=0).fit(x, y), x[:1])


def boosted() -> onnx.ModelProto:
    """500 trees of depth 6, for two classes."""
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    x, y = examples(10_000)
    trained = XGBClassifier(n_estimators=500, n_jobs=1, random_state=0).fit(x, y > 0)
    model = convert_xgboost(trained, initial_types=[("X", FloatTensorType([None, FEATURES]))])
    model.graph.output.reverse()  # the benchmark checks the first, and probabilities say more than labels
    return model


if __name__ == "__main__":
    recipe, file = sys.argv[1:]
    onnx.save({"forest": forest, "boosted": boosted}[recipe](), file)
