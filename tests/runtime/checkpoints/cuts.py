"""Cut a whole file shorter and shorter."""

import os

from computeai_hpc.runtime.checkpoints.integrity import IntegrityResult, check


def assert_whole_passes_and_any_cut_fails(path):
    assert check(str(path)) == IntegrityResult()
    size = path.stat().st_size
    for cut in sorted({size - 1, size * 9 // 10, size // 2, min(100, size - 2), 3, 1, 0}, reverse=True):
        os.truncate(path, cut)
        assert check(str(path)).problem, cut
