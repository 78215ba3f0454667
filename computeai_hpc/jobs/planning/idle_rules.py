"""What the site's profile says about a job whose GPUs sit idle."""

import math
from collections.abc import Mapping

from computeai_hpc.cluster.site.policy import measure
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.spec.plan import IdleRules


def plan_idle_rules(profile: Profile, environ: Mapping[str, str], may_end: bool) -> IdleRules:
    """Return the rules for a job with GPUs. A service and a user's own sbatch script may not be ended."""
    warning = measure("gpu_idle_warning", profile.gpu_idle_warning)
    timeout = measure("gpu_idle_timeout", profile.gpu_idle_timeout) if may_end else math.inf
    # A job is always flagged well before it is ended.
    warning = min(warning, timeout / 2)
    folder = None
    if profile.project_folder and profile.project_summaries:
        folder = expand(profile.project_folder, environ)
    return IdleRules(
        flag_seconds=warning if math.isfinite(warning) else None,
        end_seconds=timeout if math.isfinite(timeout) else None,
        project_folder=str(folder) if folder else None,
    )
