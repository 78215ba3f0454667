"""The kinds of job, and how each differs on the login node. `Plan.kind` chooses a job's kind.

What a kind does inside its allocation is in runtime/supervisor/lifecycles/.
"""

from typing import NamedTuple

INFERS = "COMPUTEAI_INFERS"  # A job with this variable is that of `infer`. It has rows in place of checkpoints.


class JobKind(NamedTuple):
    """What the login node needs to know about one kind of job."""

    name: str
    # A service runs until it is stopped, and has neither checkpoints nor metrics.
    is_service: bool = False
    # The job serves a deployment, which has files of its own and outlives the job.
    has_deployment: bool = False
    # The user's own sbatch script asks for the resources and starts the ranks.
    runs_user_script: bool = False
    # For a service, this command takes the place of `computeai resume`.
    start_command: str | None = None
    # This command says more about the job than `computeai status` does.
    status_command: str | None = None


TRAINING = JobKind("training")
USER_SCRIPT = JobKind("user script", runs_user_script=True)
SESSION = JobKind("session", is_service=True, start_command="computeai notebook")
DEPLOYMENT = JobKind(
    "deployment",
    is_service=True,
    has_deployment=True,
    start_command="computeai deployments start NAME",
    status_command="computeai deployments",
)
