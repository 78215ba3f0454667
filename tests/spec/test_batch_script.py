import pytest

from computeai_hpc.spec import batch_script


@pytest.mark.parametrize(
    "line",
    [
        'sbatch "$0"',
        "if [ ! -e done ]; then /usr/bin/sbatch --dependency=afterany:$SLURM_JOB_ID ${0}; fi",
        'echo "next: $(sbatch --parsable $0)"',
        "trap 'sbatch job.sh' USR1",
        "again() {\n  sbatch job.sh\n}\ntrap again USR1",
        'ssh login "sbatch $0"',
    ],
)
def test_a_script_that_submits_itself(line):
    assert batch_script.submits_itself(f"#!/bin/bash\n# It's a job.\n{line}\nsrun true\n")


@pytest.mark.parametrize(
    "line",
    [
        'if [ "$1" = --help ]; then echo "Usage: sbatch $0 [--help]"; exit 1; fi',
        "echo Usage: sbatch $0 CONFIG >&2",
        'config=${1:?"usage: sbatch $0 CONFIG"}',
        "data=${1:?usage: sbatch $0 DATA}",
        'echo "Usage (eval mode): sbatch $0 DATA"',
        'die "run this as: sbatch $0"',
        "cat <<END\nUsage:\n  sbatch $0 CONFIG\nEND",
        "true # sbatch $0",
        "trap 'rm -r $tmp' EXIT\necho 'Then: sbatch eval.sh'",
        "sbatch evaluate.sh",
    ],
)
def test_a_script_that_only_mentions_sbatch(line):
    assert not batch_script.submits_itself(f"#!/bin/bash\n{line}\nsrun true\n")


@pytest.mark.parametrize("opener", ["<<EOT", "<< 'EOT'", '<<-"EOT"'])
def test_directives_in_a_here_document_are_another_scripts(opener):
    script = f"#!/bin/bash\n#SBATCH -t 1\ncat > child.sh {opener}\n#SBATCH -t 2\nEOT\n#SBATCH -t 3\n"
    assert [line for line, _ in batch_script.read_header(script).warnings] == [6]
