"""Made-up pictures and sounds, with which to try a model that takes such files."""

import io
import struct
import wave
import zlib

import numpy

from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.storage.file_formats.arrays import Array

COUNT = 8
_SAMPLE_RATE = 8000


def _make_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def make_picture(number: int) -> bytes:
    """Return a small PNG file of coloured squares. Each number gives other colours and another width."""
    squares = numpy.random.default_rng(number).integers(256, size=(2, 2 + number % 3, 3), dtype="uint8")
    pixels = squares.repeat(8, axis=0).repeat(8, axis=1)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)  # It is RGB of 8 bits.
    lines = b"".join(b"\0" + line.tobytes() for line in pixels)
    chunks = _make_chunk(b"IHDR", header) + _make_chunk(b"IDAT", zlib.compress(lines)) + _make_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def make_sound(number: int) -> bytes:
    """Return a short WAV file of one tone. Each number gives another pitch and another length."""
    times = numpy.arange(_SAMPLE_RATE // 8 * (1 + number % 3)) / _SAMPLE_RATE
    samples = 128 + 60 * numpy.sin(2 * numpy.pi * 110 * (number + 2) * times)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, _SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(samples.astype("uint8").tobytes())
    return file.getvalue()


_MAKERS = {"image": make_picture, "audio": make_sound}


def make_row(schema: Schema, number: int) -> dict[str, Array] | None:
    """Return a batch of one file, if the model's only input is bytes by the name of `image` or `audio`."""
    if len(schema.inputs) != 1:
        return None
    ((name, slot),) = schema.inputs.items()
    if name not in _MAKERS or slot.datatype != "BYTES" or slot.shape not in ([-1], [-1, 1]):
        return None
    files = numpy.array([_MAKERS[name](number)], object)
    return {name: files.reshape([1] * len(slot.shape))}
