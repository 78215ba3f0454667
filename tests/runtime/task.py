"""A job that has really run, into whose folders tests put checkpoints."""

import os
import time
import zipfile

from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.scan import scan_task
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from tests.support import User


class Task:
    def __init__(self, root, *options):
        self.user = User(root)
        self.user.write("model_epoch_99.pt", "frozen with the code")
        self.user.run("--wait", "--link", "model_epoch_99.pt", *options, "true")
        self.job = JobFolder(self.user.folder("job"))
        self.cwd, self.checkpoints = self.job.task().cwd, self.job.task().checkpoints
        self._clock = time.time()

    def put(self, *names, torn=False):
        """Each a second newer than the one before."""
        for name in names:
            path = self.cwd / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                path.write_text("{}")
            else:
                with zipfile.ZipFile(path, "w") as archive:
                    archive.writestr("model.weights.h5", "weights")
            if torn:
                os.truncate(path, path.stat().st_size // 2)
            self._clock += 1
            os.utime(path, (self._clock, self._clock))

    def catalog(self):
        return Catalog(scan_task(TaskRecords(self.job)))

    def choice(self):
        return self.catalog().choose()

    def resumes_from(self):
        point = self.choice().point
        return point and (os.path.relpath(point.path, self.cwd), point.epoch, point.step)
