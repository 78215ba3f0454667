"""Small models that need only NumPy, and the results of their jobs."""

import json
from pathlib import Path

# A file or a text says what the model does with it. $GATE holds up the row "wait", and $CALLS lists what has run.
WORDS = """
    import ctypes, os, time
    import numpy
    from computeai_stages import BadInputError, Stages

    is_poisoned = False

    def prepare(given):
        (rows,) = given.values()
        words = [row.decode() if isinstance(row, bytes) else row for row in rows]
        if "refuse" in words:
            raise BadInputError("it is no picture")
        if "crash decoder" in words:
            ctypes.string_at(0)
        return words

    def finish(words):
        global is_poisoned
        while "wait" in words and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.02)
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if "crash model" in words:
            os.abort()
        if "break" in words and not os.path.exists(os.environ["GATE"]):
            open(os.environ["BROKEN"], "w").close()
        is_poisoned = is_poisoned or "poison" in words
        if is_poisoned or os.path.exists(os.environ.get("BROKEN", "")):
            raise RuntimeError("the device is lost")
        if "raise" in words:
            raise IndexError("no such word")
        if len(words) > int(os.environ.get("FITS", 1000)):
            raise MemoryError("too many")
        if "CALLS" in os.environ:
            with open(os.environ["CALLS"], "a") as calls:
                print(*words, sep="|", file=calls)
        lengths = [numpy.nan if word == "nan" else len(word) for word in words]
        return {"upper": [word.upper() for word in words], "length": numpy.array(lengths, "float32")}

    def load(path):
        return Stages(prepare, finish)
"""
OUTPUTS = ("--output-tensor", "upper:string:-1", "--output-tensor", "length:float32:-1")


def add_model(user, name, code, *tensors):
    user.write(f"{name}.py", code)
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    user.write(f"{name}.safetensors", len(header).to_bytes(8, "little") + header + bytes(4))
    user("models", "add", f"{name}.safetensors", "--loader", f"{name}:load", *tensors)


def add_words(user, given="text:string:-1"):
    add_model(user, "words", WORDS, "--input-tensor", given, *OUTPUTS)


def add_texts(user, texts, name="texts"):
    user.write(
        f"{name}/rows.jsonl", "".join(json.dumps({"id": f"{n:05}", "text": t}) + "\n" for n, t in enumerate(texts))
    )
    user("data", "add", name)


def read_results(user, name="out"):
    (version,) = user.json("data", "list", name)
    return list(map(json.loads, Path(version["path"], "results.jsonl").read_text().splitlines()))


def expect(texts):
    return [{"id": f"{n:05}", "upper": t.upper(), "length": len(t), "error": None} for n, t in enumerate(texts)]
