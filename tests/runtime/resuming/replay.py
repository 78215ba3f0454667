"""As a job, this writes one layout's files in its first attempt, and prints what it is given in its second."""

import io
import json
import os
import pickle
import struct
import sys
import time
import zipfile
from pathlib import Path


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


HEADER = json.dumps({"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
CONTENTS = {
    "": zipped({"archive/data.pkl": pickle.dumps(1, 2), "archive/version": "3"}),
    "keras": zipped({"model.weights.h5": "weights"}),
    "safetensors": struct.pack("<Q", len(HEADER)) + HEADER + b"ab",
    "pickle": pickle.dumps(1),
    "json": b"{}",
    "bytes": b"some bytes of no known format",
}


def write_entry(entry, locate):
    """Write a file that is described as "NAME KIND=TEXT", at the path that `locate` gives, and return the path."""
    name, _, description = entry.partition(" ")
    kind, _, text = description.partition("=")
    path = Path(locate(name))
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "symlink":
        path.symlink_to(text)
    else:
        path.write_bytes(text.encode() if kind == "text" else CONTENTS[kind])
    return path


def main():
    if os.environ["COMPUTEAI_ATTEMPT"] != "1":
        print(json.dumps([os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"), os.environ.get("COMPUTEAI_RESUME_EPOCH")]))
    elif os.environ["RANK"] == "0":
        layout = json.loads(Path("layouts.jsonl").read_text().splitlines()[int(sys.argv[1])])
        for entry in layout["files"]:
            time.sleep(0.02)  # Files that are written in turn get different times.
            write_entry(entry, os.path.expandvars)
        sys.exit(1)


if __name__ == "__main__":
    main()
