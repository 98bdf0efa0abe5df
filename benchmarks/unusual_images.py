"""How often the check for unusual images flags held-out X-rays, and images that are not X-rays.

python benchmarks/unusual_images.py STUDY.toml
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from chartfuse.methods.display_reference import build_display_reference
from chartfuse.readers.images import load_image
from chartfuse.readers.images.statistics import is_unusual_image
from chartfuse.study.study_file import Study

FOLD_COUNT = 5


def create_other_images():
    screenshot = load_image(Path(__file__).parents[1] / "docs/report.png")
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    return [
        screenshot,
        screenshot.convert("L").convert("RGB"),
        ImageOps.invert(screenshot),
        *map(Image.fromarray, [*load_sample_images().images, noise]),
        Image.new("RGB", (256, 256)),
    ]


def main():
    cohort, others = Study.read(sys.argv[1]).read_cohort(), create_other_images()
    folds = cohort.encounters["patient"].rank("dense").to_numpy() % FOLD_COUNT
    held_out_flags, other_flags = [], []
    for fold in range(FOLD_COUNT):
        training, test = (cohort.take(np.flatnonzero(x)) for x in (folds != fold, folds == fold))
        ranges = build_display_reference(training)["image_ranges"]
        held_out_flags += [is_unusual_image(load_image(x), ranges) for x in test.images["path"]]
        other_flags += [is_unusual_image(image, ranges) for image in others]
    for name, flags in (("held-out images", held_out_flags), ("other images", other_flags)):
        print(f"{name}: {sum(flags)} of {len(flags)} flagged")


if __name__ == "__main__":
    main()
