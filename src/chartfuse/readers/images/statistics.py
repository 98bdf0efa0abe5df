"""Pixel statistics that tell a screenshot, a photo or a blank from a model's training images."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

type ImageRanges = Mapping[str, Sequence[float]]
"""By statistic, its usual lower and upper value among a set of images."""
_SIZE, _BORDER, _LEVEL_COUNT = 128, 20, 32
_QUANTILES = 0.1, 0.9
_MARGIN = 1.5
"""How far outside its range a statistic may be, in widths of the range."""
_MIN_WIDTH = 0.05
"""The width of a range in which the training images hardly vary, such as the color of X-rays."""


def compute_image_statistics(image: Image.Image) -> dict[str, float]:
    """Return statistics of the RGB `image`, each from 0 to about 1."""
    pixels = np.asarray(image.resize((_SIZE, _SIZE), Image.Resampling.BOX)) / 255
    gray = pixels.mean(axis=2)
    shares = np.histogram(gray, _LEVEL_COUNT, (0, 1))[0] / gray.size
    shares = shares[shares > 0]
    # Text and drawings have areas of one exact value. So do the borders of an X-ray.
    samples = np.asarray(image.convert("L").resize((_SIZE, _SIZE), Image.Resampling.NEAREST))
    center = samples[_BORDER:-_BORDER, _BORDER:-_BORDER]
    is_flat = (center[1:, 1:] == center[1:, :-1]) & (center[1:, 1:] == center[:-1, 1:])
    return {
        "flatness": float(is_flat.mean()),
        "color": float(np.ptp(pixels, axis=2).mean()),
        "brightness": float(gray.mean()),
        "contrast": float(gray.std()),
        "entropy": float(-(shares * np.log(shares)).sum() / np.log(_LEVEL_COUNT)),
        "edges": float(3 * np.hypot(*np.gradient(gray)).mean()),
    }


def fit_image_ranges(statistics: Sequence[Mapping[str, float]]) -> ImageRanges:
    """Return the range of each of the images' `statistics`, rounded so that it is no image's."""
    return {
        name: np.quantile([row[name] for row in statistics], _QUANTILES).round(2).tolist()
        for name in statistics[0]
    }


def is_unusual_image(image: Image.Image, ranges_by_kind: Sequence[ImageRanges]) -> bool:
    """Return whether `image` is far outside the ranges of each kind in `ranges_by_kind`."""
    statistics = compute_image_statistics(image)
    return all(_is_outside(statistics, ranges) for ranges in ranges_by_kind)


def _is_outside(statistics: Mapping[str, float], ranges: ImageRanges) -> bool:
    return any(
        not low - margin <= statistics[name] <= high + margin
        for name, (low, high) in ranges.items()
        for margin in [_MARGIN * max(high - low, _MIN_WIDTH)]
    )
