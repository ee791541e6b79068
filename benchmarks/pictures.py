"""Real pictures for calibration and for measuring accuracy: seeded crops of the photographs within scikit-image."""

import numpy as np
from PIL import Image
from skimage import data

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "coins", "clock", "rocket", "brick", "hubble_deep_field")
"""These come in the package itself. It would download some of its others."""
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The mean and the deviation of each colour."""


def crops(count: int, seed: int, side: int = 224, colours: tuple[tuple[float, ...], ...] = IMAGENET) -> np.ndarray:
    """Normalised float32 [count, 3, side, side]. Each is a square of at least half the height of a photograph."""
    random = np.random.default_rng(seed)
    photographs = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    squares = []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        size = int(min(photograph.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(extent - size + 1)) for extent in photograph.size)
        square = photograph.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + size, top + size))
        squares.append(np.asarray(square)[:, :: random.choice((1, -1))])
    mean, deviation = colours
    return np.ascontiguousarray(((np.stack(squares) / 255 - mean) / deviation).transpose(0, 3, 1, 2), np.float32)
