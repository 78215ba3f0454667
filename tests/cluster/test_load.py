from computeai_hpc.cluster.schedulers.slurm.load import GpuPool, parse_pools

SINFO = """\
gpu|mix|gpu:a100:4(S:0-1)|gpu:a100:3(IDX:0-2)|n1
gpu|idle|gpu:a100:4|gpu:a100:0(IDX:N/A)|n2
gpu|idle*|gpu:a100:4|gpu:a100:0(IDX:N/A)|n3
gpu|drain|gpu:2|gpu:(null):0(IDX:N/A)|n4
cpu|idle|(null)|gpu:0|n5
cpu|mix|(null)|gpu:0|n6
"""


def test_gpus_are_counted_by_type_and_other_nodes_as_a_whole():
    assert parse_pools(SINFO) == [
        GpuPool("gpu", "a100", total=12, free=5, down=4),
        GpuPool("gpu", "gpu", total=2, free=0, down=2),
        GpuPool("cpu", None, total=2, free=1, down=0),
    ]
