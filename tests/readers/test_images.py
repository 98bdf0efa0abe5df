from functools import partial

import imagecodecs
import numpy as np
import polars as pl
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from chartfuse import Cohort, InputError
from chartfuse.readers.images import check_images, load_image

RAMP = np.tile(np.linspace(0, 4000, 64).astype(np.uint16), (32, 1))
RENDERED = np.tile(np.linspace(0, 255, 64), (32, 1))


def write_dicom(path, interpretation="MONOCHROME2", pixels=RAMP, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    dataset.PatientName = "Secret^Name"
    dataset.set_pixel_data(pixels, interpretation, 8 * pixels.itemsize)
    dataset.update(fields)
    dataset.save_as(path, enforce_file_format=True)
    return path


ENCODERS = {
    uid.JPEGBaseline8Bit: partial(imagecodecs.jpeg8_encode, level=95),
    uid.JPEGExtended12Bit: partial(imagecodecs.jpeg8_encode, level=95, bitspersample=12),
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k"),
}


def compress_dicom(path, syntax, encode=None):
    dataset = pydicom.dcmread(path)
    frame = (encode or ENCODERS[syntax])(dataset.pixel_array)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)


def load_gray_levels(path):
    return np.asarray(load_image(path), dtype=float)[..., 0]


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("hide_gdcm", [False, True], ids=["default", "without GDCM"])
def test_compressed_dicom_is_decoded(tmp_path, monkeypatch, syntax, hide_gdcm):
    if hide_gdcm:
        monkeypatch.delitem(pydicom.pixels.get_decoder(syntax)._available, "gdcm", raising=False)
    pixels = RENDERED.astype(np.uint8) if syntax == uid.JPEGBaseline8Bit else RAMP
    compress_dicom(path := write_dicom(tmp_path / "IM0001", pixels=pixels), syntax)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert np.abs(load_gray_levels(path) - RENDERED).max() < 4


def test_a_compression_without_a_decoder_is_reported(tmp_path):
    compress_dicom(path := write_dicom(tmp_path / "a.dcm"), uid.MPEG2MPML, np.ndarray.tobytes)
    with pytest.raises(InputError, match=r"compressed as 'MPEG2.*no decoder"):
        load_image(path)


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
def test_a_window_wider_than_the_pixels_is_not_stretched(tmp_path, interpretation):
    window = {"WindowCenter": [2000, 40], "WindowWidth": [8000, 400]}
    image = load_gray_levels(write_dicom(tmp_path / "a.dcm", interpretation, **window))
    expected = (RAMP + 2000.0) / 8000 * 255
    if interpretation == "MONOCHROME1":
        expected = 255 - expected
    assert np.abs(image - expected).max() < 1


def test_the_window_of_a_functional_group_is_applied(tmp_path):
    group, window = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = 4000, 8000
    group.FrameVOILUTSequence = [window]
    image = load_gray_levels(
        write_dicom(tmp_path / "a.dcm", SharedFunctionalGroupsSequence=[group])
    )
    assert np.abs(image - RENDERED / 2).max() < 1


def test_a_voi_table_is_not_stretched(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 13])
    table.add_new("LUTData", "US", list(range(4096)))
    image = load_gray_levels(write_dicom(tmp_path / "a.dcm", VOILUTSequence=[table]))
    assert np.abs(image - RAMP / 8191 * 255).max() < 1


def test_a_window_of_zero_width_is_ignored(tmp_path):
    image = load_gray_levels(write_dicom(tmp_path / "a.dcm", WindowCenter=0, WindowWidth=0))
    assert np.abs(image - RENDERED).max() < 1


@pytest.mark.parametrize(
    ("dtype", "padding", "fields"),
    [
        (np.int16, -2000, {"PixelPaddingValue": -2000}),
        (np.uint16, 65535, {"PixelPaddingValue": 65535}),
        (np.uint16, 6000, {"PixelPaddingValue": 7000, "PixelPaddingRangeLimit": 5000}),
    ],
)
def test_padding_is_black_and_does_not_set_the_range(tmp_path, dtype, padding, fields):
    pixels = RAMP.astype(dtype)
    pixels[0] = padding
    image = load_gray_levels(write_dicom(tmp_path / "a.dcm", pixels=pixels, **fields))
    assert not image[0].any() and np.abs(image - RENDERED)[1:].max() < 1


def test_monochrome1_is_inverted_after_the_modality_and_window_tables(tmp_path):
    fields = {
        "RescaleSlope": 1,
        "RescaleIntercept": -1000,
        "WindowCenter": 1000,
        "WindowWidth": 2000,
    }
    image = load_gray_levels(write_dicom(tmp_path / "a.dcm", "MONOCHROME1", **fields))
    assert np.abs(image - (255 - np.clip((RAMP - 1000.0) / 2000, 0, 1) * 255)).max() < 2


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, name):
    Image.fromarray(RAMP).save(tmp_path / name)
    assert np.abs(load_gray_levels(tmp_path / name) - RENDERED).max() < 1


def test_exif_rotation_is_applied_and_metadata_is_removed(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: "Secret"})
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert load_image(tmp_path / "a.jpg").size == (20, 40)
    for path in (tmp_path / "a.jpg", write_dicom(tmp_path / "a.dcm")):
        assert load_image(path).info == {} and not load_image(path).getexif()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.dcm", "b.dcm"])
def test_check_images_reports_a_truncated_file(tmp_path, name):
    path = tmp_path / name
    write_dicom(path) if "dcm" in name else Image.effect_noise((64, 64), 60).save(path)
    if name == "b.dcm":
        compress_dicom(path, uid.JPEG2000Lossless)
    cohort = Cohort(pl.DataFrame({"xray": [str(path)]}), image=["xray"])
    check_images(cohort)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match=f"{name} cannot be read") as raised:
        check_images(cohort)
    assert "Secret" not in str(raised.value)


def test_a_path_is_relative_to_its_table_and_a_url_is_not_fetched(tmp_path):
    (tmp_path / "scans").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "scans/a.png")
    (tmp_path / "visits.csv").write_text("n,xray\n1,scans\\a.png\n2,http://example.invalid/a.png\n")
    cohort = Cohort(tmp_path / "visits.csv", image=["xray"])
    check_images(cohort.take([0]))
    with pytest.raises(InputError, match="never fetched"):
        check_images(cohort)
