"""The folders of a task, into which tests put checkpoints. No job is started."""

import math
import os
import time
import zipfile

from computeai_hpc.runtime.checkpoints.aside import AsideFolder
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.rescue import Rescue
from computeai_hpc.runtime.checkpoints.scan import Scan
from computeai_hpc.runtime.checkpoints.search import Search, SearchFolder, WritingPeriod


class Task:
    """A task in its first attempt, whose saves the probe has not seen."""

    def __init__(self, root, ranks=1, pattern=None):
        self._root = root
        self.checkpoints = root / "checkpoints"
        self.output = root / "output"
        self.cwd = root / "cwd"
        for folder in (self.checkpoints, self.output, self.cwd):
            folder.mkdir()
        self._clock = time.time()
        submitted = self._clock - 1
        self.search = Search(
            places=[
                SearchFolder(self.checkpoints, True),
                SearchFolder(self.output, False),
                SearchFolder(self.cwd, False),
            ],
            own=(f"{root}/",),
            born=submitted,
            spans=[WritingPeriod(submitted, math.inf, ranks)],
            pattern=pattern,
        )

    def path(self, name):
        """Return the path of a name, which is in the working folder unless it begins with one of the variables."""
        name = name.replace("$CHECKPOINT_DIR", str(self.checkpoints)).replace("$JOB_OUTPUT_DIR", str(self.output))
        return self.cwd / name

    def put(self, *names, torn=False):
        """Write files, each a second newer than the one before."""
        for name in names:
            path = self.path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                path.write_text("{}")
            else:
                with zipfile.ZipFile(path, "w") as archive:
                    archive.writestr("model.weights.h5", "weights")
            if torn:
                os.truncate(path, path.stat().st_size // 2)
            self.make_newest(path)

    def make_newest(self, path):
        self._clock += 1
        os.utime(path, (self._clock, self._clock), follow_symlinks=False)

    def catalog(self):
        return Catalog(Scan(self.search))

    def choice(self, needs_epoch=False):
        return self.catalog().choose(needs_epoch)

    def restart(self):
        """Do what comes before another attempt. Return the choice, and the paths that were set aside."""
        rescue = Rescue(self.search, AsideFolder(self._root / "set-aside", [self._root], ".set-aside"))
        _, choice = rescue.choose()
        return choice, rescue.set_aside

    def resumes_from(self):
        point = self.choice().point
        return point and (os.path.relpath(point.path, self.cwd), point.epoch, point.step)
