"""Pictures as cameras and programs save them, and files that are not what they claim."""

import base64
import importlib
import io
import subprocess
from pathlib import Path

import numpy
import pytest
from PIL import Image

from computeai_hpc.serving.gateway.triton import samples
from computeai_hpc.serving.gateway.triton.repository import BACKEND
from tests.support import CHECKOUT

RED = Image.new("RGB", (16, 8), (200, 30, 30))


@pytest.fixture
def decoding(monkeypatch):
    monkeypatch.syspath_prepend(BACKEND)
    return importlib.import_module("computeai_decoding")


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *((saved(RED, kind), (200, 30, 30)) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")),
        (saved(RED.convert("CMYK"), "JPEG"), (200, 30, 30)),
        (saved(RED.quantize()), (200, 30, 30)),
        (saved(Image.new("RGBA", (8, 8), (200, 30, 30, 9))), (200, 30, 30)),
        (saved(Image.new("L", (8, 8), 90)), (90, 90, 90)),
        *((saved(Image.new("I;16", (8, 8), 90 * 257), kind), (90, 90, 90)) for kind in ("PNG", "TIFF", "PPM")),
        (base64.b64encode(saved(RED)), (200, 30, 30)),
        (base64.encodebytes(saved(RED, "BMP")).decode(), (200, 30, 30)),
        (b"data:image/png;base64," + base64.b64encode(saved(RED)), (200, 30, 30)),
    ],
    ids=lambda _: "",
)
def test_a_picture_keeps_its_colours(decoding, data, colour):
    numpy.testing.assert_allclose(decoding.read_picture(data).getpixel((4, 4)), colour, atol=4)


def test_a_photo_is_turned_upright(decoding):
    photo = RED.copy()
    photo.paste((0, 0, 255), (0, 0, 8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = decoding.read_picture(saved(photo, "JPEG", exif=exif))
    assert upright.size == (8, 16)
    assert upright.getpixel((4, 1))[2] > 200


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "not a picture in JPEG"),
        (samples.make_sound(0), "not a picture"),
        (saved(RED, "EPS"), "not a picture"),
        (b"abcdefghijklmnopqrstuvwxyz and more", "neither a file's bytes nor their base64"),
        (saved(Image.effect_noise((99, 99), 50), "JPEG")[:2000], "damaged"),
        (b"P5 9000 9000 255 ", "9,000 x 9,000 pixels"),
        (b"P5 90000 90000 255 ", "80,000,000 pixels"),
        (saved(Image.new("L", (1, 5000))), "100 times the other"),
        (saved(Image.new("F", (8, 8)), "TIFF"), "floats"),
        (saved(Image.new("I", (8, 8), 200), "TIFF"), "32 bits"),
    ],
    ids=lambda _: "",
)
def test_a_bad_picture_is_refused_by_its_place(decoding, data, reason):
    with pytest.raises(decoding.BadInputError, match=f"^image 2 of 2: .*{reason}"):
        decoding.decode_rows({"image": [samples.make_picture(0), data]}, "image", decoding.read_picture)


def test_text_is_utf8_within_a_limit(decoding):
    assert decoding.read_text("猫".encode()) == decoding.read_text("猫") == "猫"
    for data, reason in ((saved(RED), "UTF-8"), (b"a" * (2**18 + 1), "may have 262,144")):
        with pytest.raises(decoding.BadInputError, match=reason):
            decoding.read_text(data)


@pytest.mark.heavy
def test_sounds():
    script = Path(__file__).with_name("check_sounds.py")
    subprocess.run([CHECKOUT / ".venv-heavy/bin/python", script], env={"PYTHONPATH": BACKEND}, check=True)
