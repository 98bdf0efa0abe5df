"""A pydicom decoder plugin for the JPEG family, backed by imagecodecs.

It decodes 12-bit JPEG, for which pydicom's only plugin is under the GPL, and HTJ2K. Where GDCM
is not installed, it decodes the other syntaxes too.
"""

import threading

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "chartfuse"
_REGISTRY_LOCK = threading.Lock()
SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
)


def register_plugin(syntax: uid.UID) -> None:
    """Add this plugin to pydicom's decoder of the transfer syntax `syntax`, once."""
    decoder = get_decoder(syntax)
    with _REGISTRY_LOCK:
        if PLUGIN not in decoder.available_plugins:
            decoder.add_plugin(PLUGIN, (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes `syntax`. pydicom calls it by this name."""
    return syntax in SYNTAXES


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    """Return the samples of the frame `source`, and record their layout in `runner`."""
    if runner.transfer_syntax in uid.JPEGTransferSyntaxes:
        # Equal color spaces turn conversion off: pydicom converts as the DICOM header says.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(source)
    else:
        samples = imagecodecs.jpeg2k_decode(source)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    runner.set_option("planar_configuration", 0)
    return samples.tobytes()
