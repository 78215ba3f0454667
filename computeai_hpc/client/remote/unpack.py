"""Runs on the login node, before anything of ours is there: takes in zips, and makes one folder of them."""

import io
import os
import shutil
import sys
import zipfile


def main(target: str) -> None:
    draft = f"{target}.tmp-{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        print("\n@@computeai ready", flush=True)
        while size := int(sys.stdin.buffer.readline()):
            with zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(size))) as archive:
                archive.extractall(draft)
        if os.path.exists(f"{draft}/computeai"):
            os.chmod(f"{draft}/computeai", 0o700)
        if not os.path.exists(target):
            os.rename(draft, target)
        print("\n@@computeai done", flush=True)
    except OSError as error:
        print(f"\n@@computeai {error}", flush=True)
        sys.stdin.buffer.read()
    finally:
        shutil.rmtree(draft, ignore_errors=True)


if __name__ == "__main__":
    main(os.path.join(os.environ["HOME"], sys.argv[1]))
