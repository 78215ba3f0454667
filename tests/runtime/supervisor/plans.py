"""Plans for tests that start no job."""

from computeai_hpc.spec.plan import CheckpointRules, Code, Plan, Program, Recovery, Resources


def make_plan(ranks=1, **fields):
    defaults = {
        "name": "job",
        "scheduler": "local",
        "allocation": Resources(ranks=ranks, nodes=1, ranks_per_node=ranks),
        "program": Program(command=[b"true"], launcher="torch"),
        "code": Code(project="/project"),
        "recovery": Recovery(),
        "checkpoints": CheckpointRules(),
    }
    return Plan(**defaults | fields)
