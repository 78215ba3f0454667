"""Decode what callers send as pictures, text and sound, within limits. Runs in the user's Python."""

import base64
import binascii
import io
import re
from typing import Any, Callable

import numpy
from computeai_stages import BadInputError

MOST_FILE_BYTES = 64 * 2**20
MOST_TEXT_BYTES = 256 * 2**10
MOST_PIXELS = 80_000_000
MOST_ASPECT = 100  # A model scales the short side up, so a thin picture would grow without bound.
LEAST_SECONDS = 0.1  # A model's first convolutions need some hundreds of samples.
MOST_CHANNELS = 8
SAMPLE_RATES = range(4_000, 384_001)

# Pillow reads many more, some through outside programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_SOUND_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "OGG", "MP3", "AIFF")
_NO_PICTURE = "it is not a picture in JPEG, PNG, WebP, GIF, BMP, TIFF or PPM"
_NO_SOUND = "it is not a sound in WAV, FLAC, Ogg, MP3 or AIFF"
_DATA_URL = re.compile(rb"data:[\w/+.;=-]{0,100};base64,")
_BASE64_START = re.compile(rb"[A-Za-z0-9+/]{16}")  # No file of these formats starts so.
_FRAMES_AT_ONCE = 2**16


def decode_rows(given: "dict[str, Any]", name: str, decode: Callable[[Any], Any]) -> "list[Any]":
    """Return each row of an input, decoded. The error for a bad row says which it is."""
    rows = given[name]
    decoded = []
    for number, row in enumerate(rows, 1):
        try:
            decoded.append(decode(row))
        except BadInputError as error:
            place = f"{name} {number} of {len(rows)}" if len(rows) > 1 else name
            raise BadInputError(f"{place}: {error}") from None
    return decoded


def _as_bytes(row: Any) -> bytes:
    return row.encode(errors="surrogatepass") if isinstance(row, str) else bytes(row)


def read_text(row: Any) -> str:
    data = _as_bytes(row)
    if len(data) > MOST_TEXT_BYTES:
        raise BadInputError(f"it has {len(data):,} bytes, and a text may have {MOST_TEXT_BYTES:,}")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise BadInputError("it is not text in UTF-8") from None


def _open(row: Any) -> io.BytesIO:
    """Return a file that has come as its bytes, or else in base64, as it must in JSON."""
    data = _as_bytes(row)
    if not data:
        raise BadInputError("it is empty")
    if len(data) > MOST_FILE_BYTES:
        raise BadInputError(f"it has {len(data):,} bytes, and a file may have {MOST_FILE_BYTES:,}")
    url = _DATA_URL.match(data)
    if url:
        data = data[url.end() :]
    if url or _BASE64_START.match(data):
        try:
            data = base64.b64decode(data.translate(None, b"\r\n"), validate=True)
        except binascii.Error:
            raise BadInputError("it is text, and neither a file's bytes nor their base64") from None
    return io.BytesIO(data)


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadInputError(f"it has {width:,} x {height:,} pixels, and a picture may have {MOST_PIXELS:,}")
    if max(width, height) > MOST_ASPECT * min(width, height):
        raise BadInputError(f"it has {width:,} x {height:,} pixels, and one side may be {MOST_ASPECT} times the other")


def _to_eight_bits(picture: Any) -> Any:
    """Scale a grey picture of 16 bits down. Pillow's own conversion would make nearly all of it white."""
    from PIL import Image

    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    # Pillow also gives the mode I to the 16 bits of other formats.
    if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
        raise BadInputError(
            "its pixels are floats, signed or of 32 bits, so their range is not known. Save 8 or 16 bits"
        )
    return Image.fromarray((numpy.asarray(picture) >> 8).astype("uint8"))


def read_picture(row: Any, mode: str = "RGB") -> Any:
    """Return a picture of Pillow's, upright and in that mode."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    file = _open(row)
    try:
        picture = Image.open(file, formats=_PICTURE_FORMATS)
        _check_size(*picture.size)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        upright = _to_eight_bits(picture)
        return upright if upright.mode == mode else upright.convert(mode)
    except (BadInputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadInputError(_NO_PICTURE) from None
    except Image.DecompressionBombError:
        raise BadInputError(f"it has more than the {MOST_PIXELS:,} pixels that a picture may have") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds for a damaged file.
        raise BadInputError(f"the picture is damaged: {error}") from None


def _check_sound(sound: Any) -> None:
    if sound.format not in _SOUND_FORMATS:
        raise BadInputError(_NO_SOUND)
    if sound.channels > MOST_CHANNELS:
        raise BadInputError(f"it has {sound.channels} channels, and a sound may have {MOST_CHANNELS}")
    if sound.samplerate not in SAMPLE_RATES:
        allowed = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,}"
        raise BadInputError(f"it has {sound.samplerate:,} samples a second, and a sound may have {allowed}")


def _read_mono(sound: Any, rate: int, most_seconds: int) -> Any:
    """Read a sound in blocks, since its header may understate its length, or not state it."""
    import soxr

    resampler = soxr.ResampleStream(sound.samplerate, rate, 1)
    blocks = []
    frames = 0
    is_last = False
    while not is_last:
        block = sound.read(_FRAMES_AT_ONCE, dtype="float32", always_2d=True).mean(axis=1)
        is_last = len(block) < _FRAMES_AT_ONCE
        frames += len(block)
        if frames > most_seconds * sound.samplerate:
            raise BadInputError(f"it is longer than the {most_seconds} seconds that this model takes")
        if not numpy.isfinite(block).all():
            raise BadInputError("some of its samples are not numbers")
        blocks.append(block if sound.samplerate == rate else resampler.resample_chunk(block, last=is_last))
    return numpy.concatenate(blocks)


def read_sound(row: Any, rate: int, most_seconds: int) -> Any:
    """Return a sound as one channel of floats, with `rate` samples a second."""
    import soundfile

    file = _open(row)
    try:
        sound = soundfile.SoundFile(file)
    except RuntimeError:
        raise BadInputError(_NO_SOUND) from None
    with sound:
        _check_sound(sound)
        try:
            samples = _read_mono(sound, rate, most_seconds)
        except RuntimeError as error:
            raise BadInputError(f"the sound is damaged: {error}") from None
    if len(samples) < LEAST_SECONDS * rate:
        raise BadInputError(f"it is shorter than {LEAST_SECONDS} seconds")
    return samples
