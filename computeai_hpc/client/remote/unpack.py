"""Make one folder of the zip files on stdin. This runs on the login node, before anything of ours is there."""

import io
import os
import shutil
import sys
import zipfile


def main(target: str) -> None:
    """Unpack into the target. Each zip file follows a line with its size, and a size of 0 ends them."""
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
        sys.stdin.buffer.read()  # The laptop reads the error only once it has written everything.
    finally:
        shutil.rmtree(draft, ignore_errors=True)


if __name__ == "__main__":
    main(os.path.join(os.environ["HOME"], sys.argv[1]))
