from computeai_hpc.runtime.rank import usage


def test_gpu_use_counts_only_the_jobs_own_gpus():
    listed = "0, GPU-a, 10, 100\n1, GPU-b, 90, 300\n2, GPU-c, [N/A], 500\n"
    assert usage.parse_gpus(listed, "1,2") == (90, 800 * 2**20)
    assert usage.parse_gpus(listed, "GPU-a") == (10, 100 * 2**20)
    assert usage.parse_gpus(listed, "4,5,6") == (50, 900 * 2**20)
