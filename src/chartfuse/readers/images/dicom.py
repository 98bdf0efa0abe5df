"""The pixels of a DICOM file, as a viewer would show them."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    apply_windowing,
    get_decoder,
    pixel_array,
)
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    JPEGExtended12Bit,
    RLELossless,
    UncompressedTransferSyntaxes,
)

from chartfuse.runtime.errors import ChartError


def count_pixels(path: Path) -> int:
    """Return the number of pixels in one frame of `path`, from its header."""
    header = _read_dataset(path, with_pixels=False)
    return int(header.Rows) * int(header.Columns)


def verify_pixels(path: Path) -> None:
    """Raise if the pixels of `path` are absent or truncated, without decompressing them."""
    dataset = _read_dataset(path, with_pixels=True)
    _select_plugin(dataset, path)
    if not dataset.file_meta.TransferSyntaxUID.is_compressed:
        pixel_array(dataset, index=0)
    elif not dataset.PixelData:
        raise ValueError("no pixels")


def read_pixels(path: Path) -> tuple[np.ndarray, tuple[float, float] | None]:
    """Return the middle frame of `path`, and the values of black and white if they are fixed."""
    dataset = _read_dataset(path, with_pixels=True)
    index = int(dataset.get("NumberOfFrames") or 1) // 2
    pixels = pixel_array(dataset, index=index, decoding_plugin=_select_plugin(dataset, path))
    interpretation = dataset.PhotometricInterpretation
    if interpretation == "PALETTE COLOR":
        return apply_color_lut(pixels, dataset), None
    if not interpretation.startswith("MONOCHROME"):
        return pixels, (0, 2 ** int(dataset.BitsStored) - 1)
    _copy_frame_attributes(dataset, index)
    is_padding = _find_padding(pixels, dataset)
    values, (black, white) = _apply_window(apply_modality_lut(pixels, dataset), is_padding, dataset)
    if interpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        black, white = white, black
    return np.where(is_padding, black, values), (black, white)


def _apply_window(
    values: np.ndarray, is_padding: np.ndarray, dataset: pydicom.Dataset
) -> tuple[np.ndarray, tuple[float, float]]:
    """Return `values` after the VOI table or window, and the range of that transform's output."""
    if (tables := dataset.get("VOILUTSequence")) and tables[0].get("LUTData"):
        return apply_voi(values, dataset), (0.0, 2.0 ** tables[0].LUTDescriptor[2] - 1)
    width = np.ravel(dataset.get("WindowWidth") or 0)[0]
    if width > 0 and dataset.get("WindowCenter") is not None:
        low, high = apply_windowing(np.array([-np.inf, np.inf]), dataset).tolist()
        return apply_windowing(values, dataset), (low, high)
    visible = values if is_padding.all() else values[~is_padding]
    return values, (float(np.nanmin(visible)), float(np.nanmax(visible)))


def _find_padding(pixels: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """Return a mask of the stored `pixels` that lie outside the imaged area."""
    if (value := dataset.get("PixelPaddingValue")) is None:
        return np.zeros(pixels.shape, dtype=bool)
    limit = dataset.get("PixelPaddingRangeLimit")
    # The cast wraps a signed value that was written as unsigned, such as 63536 for -2000.
    ends = np.array([value, value if limit is None else limit]).astype(pixels.dtype)
    return (pixels >= ends.min()) & (pixels <= ends.max())


def _copy_frame_attributes(dataset: pydicom.Dataset, index: int) -> None:
    """Copy the rescale and window of frame `index` from an enhanced file's functional groups."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or []
    for group in (*shared, *per_frame[index : index + 1]):
        for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            if items := group.get(keyword):
                dataset.update(items[0])


def _select_plugin(dataset: pydicom.Dataset, path: Path) -> str:
    """Return the name of the decoder plugin for `dataset`; empty for pydicom's default."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in (*UncompressedTransferSyntaxes, RLELossless):
        return ""
    from chartfuse.readers.images import dicom_decoder

    if not dicom_decoder.is_available(syntax):
        raise ChartError(
            f"The image {path} is compressed as {syntax.name[:80]!r}, for which no decoder is "
            "installed. Save it uncompressed, or as JPEG, JPEG-LS or JPEG 2000."
        )
    is_12_bit_jpeg = syntax == JPEGExtended12Bit and dataset.BitsStored != 8
    if "gdcm" in get_decoder(syntax).available_plugins and not is_12_bit_jpeg:
        return ""
    dicom_decoder.register_plugin(syntax)
    return dicom_decoder.PLUGIN


def _read_dataset(path: Path, with_pixels: bool) -> pydicom.Dataset:
    with path.open("rb") as file:
        # pydicom would inflate the whole file at once, with no limit.
        if DeflatedExplicitVRLittleEndian.encode() in file.read(4096):
            raise ChartError(f"The image {path} is a deflated DICOM file. Save it uncompressed.")
    dataset = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return dataset
