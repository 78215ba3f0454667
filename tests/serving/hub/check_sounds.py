"""Runs in the heavy Python, which has soundfile. A tone keeps its pitch and length, and bad files are refused."""

import base64
import io

import numpy
import soundfile
from computeai_decoding import BadInputError, read_sound


def tone(seconds=5.0, rate=16000, channels=1, kind="WAV", subtype=None, level=0.5):
    samples = numpy.zeros((int(seconds * rate), channels))
    samples[:, -1] = level * numpy.sin(2 * numpy.pi * 440 * numpy.arange(len(samples)) / rate)
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind, subtype=subtype)
    return file.getvalue()


def refusal(data):
    try:
        read_sound(data, 16000, 30)
    except BadInputError as error:
        return str(error)
    return ""


good = [tone(rate=44100, channels=2, kind=kind) for kind in ("WAV", "FLAC", "OGG", "MP3", "AIFF")]
good += [tone(rate=8000, subtype="PCM_U8"), tone(rate=48000, kind="OGG", subtype="OPUS"), base64.b64encode(tone())]
for number, data in enumerate(good):
    samples = read_sound(data, 16000, 30)
    assert samples.dtype == "float32" and abs(len(samples) - 80000) <= 1, (number, len(samples))
    assert abs(numpy.fft.rfft(samples[:32000])).argmax() == 880, number

bad = {
    "not a sound": b"RIFF and nothing else",
    "not a sound in WAV": tone(kind="AU"),
    "longer than the 30 seconds": tone(31, kind="FLAC"),
    "shorter than 0.1 seconds": tone(0.01),
    "shorter": tone(0),
    "9 channels": tone(1, channels=9),
    "10 samples a second": tone(rate=10),
    "not numbers": tone(subtype="FLOAT", level=numpy.nan),
    "damaged": tone(kind="FLAC")[:9000],
}
for reason, data in bad.items():
    assert reason in refusal(data), (reason, refusal(data))
