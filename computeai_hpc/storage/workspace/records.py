"""The records in a job's folder. docs/files.md describes them; new fields need defaults."""

from enum import StrEnum

import msgspec

from computeai_hpc.spec.granted import Granted
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import Runs
from computeai_hpc.storage.workspace.updates import Replaced

FORMAT = 1


class Cause(StrEnum):
    """Why an attempt ended."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    DRILL = "drill"
    NODE_FAILURE = "node-failure"
    BAD_NODE = "bad-node"
    TIME_LIMIT = "time-limit"
    HANDED_OVER = "handed-over"
    STOPPED_EARLY = "stopped-early"
    BUDGET = "budget"
    CRASHED = "crashed"
    STALLED = "stalled"
    IDLE_GPUS = "idle-gpus"
    OUT_OF_MEMORY = "out-of-memory"
    GPU_OUT_OF_MEMORY = "gpu-out-of-memory"
    DISK_FULL = "disk-full"
    NOT_STARTED = "not-started"
    NOT_SUBMITTED = "not-submitted"
    DEPENDENCY = "dependency"
    LOST = "lost"


class Outcome(StrEnum):
    """What becomes of a task after an attempt."""

    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    AGAIN = "again"


class Limit(StrEnum):
    """What kept a job from going on."""

    RECOVERY_OFF = "recovery-off"
    RETRIES = "retries"
    ATTEMPTS = "attempts"
    TOTAL_TIME = "total-time"
    NO_SLICES = "no-slices"
    NO_PROGRESS = "no-progress"
    NO_CHECKPOINT = "no-checkpoint"
    NO_WAY_BACK = "no-way-back"
    SAME_FAULT = "same-fault"


class Fault(StrEnum):
    """What is wrong with a node."""

    GPU = "gpu"
    FILES = "files"
    START = "start"  # A launcher never started there.
    SILENT = "silent"  # Its launchers stopped answering.


class Way(StrEnum):
    """How a restart gets back to the job's work, or why it does not."""

    FIT = "fit"  # The probe resumes a library's training loop.
    ARGS = "args"  # --resume-args is appended.
    OPTION = "option"  # The probe fills in the script's own option.
    VARIABLE = "variable"  # The script reads the resume variables.
    ITSELF = "itself"  # The script looks for its checkpoint.
    UNSEEN = "unseen"  # The probe cannot see into the program.
    NO_SAVE = "no-save"
    NO_OPTION = "no-option"
    SEVERAL_OPTIONS = "several-options"
    SEVERAL_MODELS = "several-models"
    NO_OPTIMIZER = "no-optimizer"
    OPTION_CRASHED = "option-crashed"

    @property
    def starts_over(self) -> bool:
        return self in (Way.NO_OPTION, Way.SEVERAL_OPTIONS, Way.SEVERAL_MODELS, Way.NO_OPTIMIZER, Way.OPTION_CRASHED)


class Record(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower, omit_defaults=True):
    """A stored record. Its tag is its class's name in lower case, so a renamed class must name its old tag."""


class JobRecord(Record, tag="job", frozen=True, kw_only=True):
    """spec.json: what never changes about a job."""

    format: int
    name: str
    time: float
    folder: str
    environ: dict[str, str] = {}  # The submitting shell's variables, less whatever looks like a secret.
    secrets: list[str] = []  # The names of the variables that were left out as secrets.
    labels: list[str] = []  # The stored rows have these columns, which describe the tasks and fill no placeholder.


class LocalProcess(msgspec.Struct, frozen=True):
    host: str
    pid: int


class Submission(Record, frozen=True, kw_only=True):
    """requests/N.json, for `run` and for each `resume`."""

    time: float
    spec: JobSpec  # The options as they were given, without the command.
    words: list[bytes]  # The command as it was given, which need not be text.
    plan: Plan
    submitter: LocalProcess
    toolkit: str | None = None  # The copy of this package that the job runs.
    replaced: list[Replaced] = []  # Each `update` has changed the spec and the plan, and added the old ones here.


class Cancellation(Record, frozen=True, kw_only=True):
    """requests/N.json, for a `cancel`."""

    time: float
    tasks: Runs | None = None  # None stands for all tasks.


class Receipt(Record, frozen=True, kw_only=True):
    """requests/N.receipt.json: what the scheduler has taken of submission N, by part."""

    slurm_ids: list[str] = []
    processes: list[LocalProcess] = []
    given_up: bool = False  # The other parts will not follow.


class SlurmFinalState(Record, tag="epitaph", frozen=True, kw_only=True):
    """requests/N.epitaph.json: how Slurm said each task ended, kept because Slurm forgets."""

    slurm_state: str
    attempts: int  # The record is void once there are more, since an ended job can be requeued by hand.


class ResumePoint(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    epoch: int | None = None
    step: int | None = None
    modified: float = 0.0
    shards: dict[int, str] = {}  # Each rank's own file.


class RankExit(Record, frozen=True, kw_only=True):
    """rank-N.exit.json: how one rank ended."""

    rank: int
    host: str
    code: int  # It is negative for a signal.
    stopped: bool = False  # The rank had been told to stop.
    oom_killed: bool = False
    disk_full: bool = False
    started: bool = True
    has_its_gpus: bool = False  # The script says that it finds no GPU, and yet its launcher finds them.
    tail: str = ""
    peak_memory: int | None = None  # The most bytes that any one of its processes had resident.


class Started(Record, frozen=True, kw_only=True):
    """The first event of every attempt."""

    request: int
    time: float
    file_time: float  # This is by the file server's clock, to compare with the times of files.
    version: str
    ranks: int
    slurm_id: str | None = None
    own_id: str | None = None  # An array's element has a plain id of its own, beside ARRAY_INDEX.
    restarts: int = 0
    nodes: str = ""
    granted: Granted | None = None
    snapshot: str | None = None
    log_start: int = 0  # Where this attempt's part of the scheduler's log begins.
    # These are for a wrapped script, whose output goes where its options say.
    stdout: str | None = None
    stdout_start: int = 0
    stderr: str | None = None


class Outlook(Record, frozen=True, kw_only=True):
    """outlook.json: what a restart would do."""

    way: Way
    path: str | None = None
    library: str | None = None  # The library whose training loop Way.FIT resumes.
    flags: list[str] = []  # The script's resume options.
    is_switch: bool = False  # Its one option takes no path.
    has_failed: bool = False  # An attempt that was started in this way has started over.
    unprotected: dict[str, str] = {}  # Each file that is overwritten with no copy, and the reason.
    unsaved: str | None = None  # Why the probe's last save of a training loop failed.


class Resuming(Record, frozen=True, kw_only=True):
    """What the supervisor found and did before it started the ranks."""

    point: ResumePoint | None = None
    outlook: Outlook | None = None
    set_aside: list[str] = []
    put_back: list[str] = []  # Files whose previous version was restored.
    incomplete: dict[str, float] = {}  # Checkpoints that have lost a part to set_aside, each with its time.
    args_unfilled: bool = False  # --resume-args needs an epoch that this checkpoint does not name.
    newer_than_pickle: str | None = None  # A later attempt saved this, and its checkpoint() was not called.


class Mended(Record, frozen=True, kw_only=True):
    """The task has ended in the middle of a save, which was then undone."""

    set_aside: list[str]
    put_back: list[str]


class Unloaded(Record, frozen=True, kw_only=True):
    """The attempt ended while a training loop was loading this checkpoint, which the probe had given it."""

    path: str


class Added(Record, frozen=True, kw_only=True):
    """The probe gave these arguments to the script's parser."""

    words: list[str]


class Rendezvous(Record, frozen=True, kw_only=True):
    """Whether the ranks were seen to meet at MASTER_PORT."""

    met: bool


class FirstSaves(Record, tag="saved", frozen=True, kw_only=True):
    """The first epochs saved, which tell how the script numbers them even after pruning."""

    epochs: list[int]


class Loss(Record, frozen=True, kw_only=True):
    """A loss has become NaN or infinite at this place, or all are finite again."""

    not_finite: str | None = None
    epoch: int | None = None
    step: int | None = None


class Unjudged(Record, frozen=True, kw_only=True):
    """The attempt has ended with checkpoints, and the metric that --keep-best names is known for none of them."""

    metrics: list[str] = []


class GoalMissing(Record, frozen=True, kw_only=True):
    """The attempt has reported these metrics and not the one that --goal names, or else it has reported that now."""

    is_missing: bool
    metrics: list[str] = []


class ProjectChanges(Record, tag="project", frozen=True, kw_only=True):
    """What the attempt has had to do with the user's own project so far, by paths within it."""

    changed: list[str] = []
    missed: list[str] = []  # It looked for these, which were left out.


class Continued(Record, frozen=True, kw_only=True):
    """The script was seen to go on. Of this record and StartedOver, an attempt's last one counts."""

    path: str | None = None  # What it was seen to load, if anything.
    modified: float | None = None
    is_new_stage: bool = False  # It loaded nothing, and began a later fold or stage.


class StartedOver(Record, frozen=True, kw_only=True):
    """The script was seen to begin its training again."""

    kept_in: str | None = None  # The earlier checkpoints were saved in this folder.
    loaded: str | None = None  # It loaded this, and yet counted from its beginning.


class Stopping(Record, frozen=True, kw_only=True):
    """Written as soon as the cause is known, since Slurm may kill the supervisor before the ranks end."""

    cause: Cause


class Silent(Record, frozen=True, kw_only=True):
    """The ranks have been silent for much longer than usual. With no `look`, they are active again."""

    look: int = 0  # The number of the look that has their stacks.
    since: float = 0  # This is in seconds from the attempt's start.
    longest_pause: float = 0
    memory_kill_on: str | None = None  # The kernel killed a process on this node as the silence began.


class IdleGpus(Record, frozen=True, kw_only=True):
    """So many of the attempt's GPUs have been idle for long. With a count of 0, none is any more."""

    count: int = 0
    of: int = 0
    since: float = 0  # These two are in seconds from the attempt's start.
    ends_at: float | None = None


class PackagesChanged(Record, frozen=True, kw_only=True):
    changes: list[str] = []
    since_attempt: int | None = None  # It is None where they are known from the submit.


class NodeFault(msgspec.Struct, frozen=True, kw_only=True):
    kind: Fault
    nodes: list[str]
    evidence: str = ""


class Ended(Record, frozen=True, kw_only=True):
    """Why an attempt ended, and what follows."""

    cause: Cause
    outcome: Outcome
    time: float
    seconds: float
    file_time: float | None = None
    limit: Limit | None = None
    spare: bool = False  # It is a successor that ended while its predecessor still served.
    option_crashed: bool = False  # It crashed before its first step, with an option that the probe had added.
    uncatalogued: bool = False  # The mark that has its model catalogued could not be made.
    in_vain: bool = False  # It met its time limit before it had added to the job's work.
    lost_output: bool = False  # A log could not be written, since the disk was full.
    failure: RankExit | None = None
    fault: NodeFault | None = None
    detail: str = ""


class Handover(Record, frozen=True, kw_only=True):
    """handovers/SLURM_ID.json: a Slurm job has ended with tasks left, and was not requeued."""

    successor: str | None = None
    barred: bool = False  # A job that --after names did not complete.
    detail: str = ""  # Why there is no successor.


class Catalogued(Record, frozen=True, kw_only=True):
    """catalogued.json: what became of the job's model."""

    model: str | None = None
    in_place: bool = False  # The registry only links to the job's own file.
    problem: str | None = None  # Why the last try failed. Cataloguing is tried again.
    refusal: str | None = None  # Why none of its models was taken.


class Heartbeat(Record, tag="pulse", frozen=True, kw_only=True):
    """pulse.json: how long the attempt is known to have run, should it end without a word."""

    seconds: float


Request = Submission | Cancellation
_ResumingEvent = Resuming | Unloaded | Added | Continued | StartedOver | Mended
Event = (
    Started
    | Rendezvous
    | FirstSaves
    | Loss
    | Unjudged
    | GoalMissing
    | ProjectChanges
    | Silent
    | IdleGpus
    | PackagesChanged
    | Stopping
    | Ended
    | _ResumingEvent
)
