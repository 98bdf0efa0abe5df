"""Image files as 8-bit RGB images. Only pixels leave this package, never a header field."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import InvalidChartsError
from chartfuse.readers import limits
from chartfuse.runtime.errors import ChartError, InputError, quote_cell

# An allowlist, because Pillow passes some other formats to external programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000")
_DICOM_RENDERING_VERSION = 2
"""Increment it when `load_image` gives other pixels for the same DICOM file."""


class UndecodableImageError(ChartError):
    """A file is damaged, or is in no supported image format."""


def load_image(path: str | Path) -> Image.Image:
    """Return the image at `path` in RGB, upright, and with DICOM's display transforms applied.

    Raise a ChartError that names the file if it cannot be read.
    """
    path = Path(path)
    with _report_image_errors(path):
        if _is_dicom(path):
            from chartfuse.readers.images import dicom

            _check_pixel_count(path, dicom.count_pixels(path))
            return Image.fromarray(_scale_to_uint8(*dicom.read_pixels(path))).convert("RGB")
        with Image.open(path, formats=_FORMATS) as opened:
            _check_pixel_count(path, opened.width * opened.height)
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                image = Image.fromarray(_scale_to_uint8(_read_high_depth_pixels(image, opened)))
            image = image.convert("RGB")
            image.info.clear()
            return image


def get_rendering_version(path: str | Path) -> int:
    """Return the version of the code that renders the file `path`, for use in cache keys."""
    return _DICOM_RENDERING_VERSION if _is_dicom(Path(path)) else 1


def check_images(cohort: Cohort) -> None:
    """Raise InvalidChartsError if an image of `cohort` cannot be read.

    It may be missing, unsupported, oversized or truncated. Most files are not decoded, so this
    check can precede the expensive stages.
    """
    faults: dict[str, str] = {}
    for path, rows in cohort.images.group_by("path", maintain_order=True).agg("row").iter_rows():
        try:
            _verify_image(Path(path))
        except InputError as error:
            faults |= dict.fromkeys(cohort.encounters["id"].gather(rows), str(error))
            cohort.check_fault_count(faults)
    if faults:
        raise InvalidChartsError(faults)


def _verify_image(path: Path) -> None:
    with _report_image_errors(path):
        if _is_dicom(path):
            from chartfuse.readers.images import dicom

            _check_pixel_count(path, dicom.count_pixels(path))
            dicom.verify_pixels(path)
            return
        with Image.open(path, formats=_FORMATS) as opened:
            _check_pixel_count(path, opened.width * opened.height)
            if opened.format == "PNG":
                opened.verify()
            elif opened.format != "JPEG" or not _has_jpeg_end_marker(path):
                opened.load()


def _scale_to_uint8(
    pixels: np.ndarray, value_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Scale `pixels` so that `value_range`, by default their own, becomes 0 to 255."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = value_range or (values.min(), values.max())
    return ((values - low) * (255 / (high - low or 1))).round().clip(0, 255).astype(np.uint8)


def _read_high_depth_pixels(image: Image.Image, opened: Any) -> np.ndarray:
    pixels = np.asarray(image, dtype=np.float32)
    white_is_zero = opened.format == "TIFF" and opened.tag_v2.get(262) == 0
    return -pixels if white_is_zero else pixels


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom")


def _has_jpeg_end_marker(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-2, 2)
        return file.read() == b"\xff\xd9"


def _check_pixel_count(path: Path, pixel_count: int) -> None:
    if pixel_count > limits.MAX_PIXELS:
        raise ChartError(
            f"The image {path} has over {limits.MAX_PIXELS // 10**6} million pixels, which is "
            "the limit. Reduce its resolution."
        )


@contextmanager
def _report_image_errors(path: Path) -> Iterator[None]:
    if not os.path.isfile(path):  # noqa: PTH113  (Path raises on a cell too long to be a path)
        display_name = path if path.suffix[1:].isalnum() else quote_cell(path.name)
        raise ChartError(
            f"The image {display_name} does not exist. Paths are relative to the study file or to "
            "the table that lists them, and URLs are never fetched."
        )
    try:
        # The libraries' warnings and messages can quote header fields.
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        _check_pixel_count(path, limits.MAX_PIXELS + 1)
    except Exception as error:  # decoders raise arbitrary exceptions on a damaged file
        raise UndecodableImageError(
            f"The image {path} cannot be read ({type(error).__name__}): it is damaged, or is not "
            "DICOM, JPEG, PNG or TIFF. Replace the file, or remove its row."
        ) from None
