"""What Slurm's limits on an account mean for a job. Slurm enforces them; we only say so early, and in words."""

from collections.abc import Iterator

import msgspec

from computeai_hpc.cluster import query_cache
from computeai_hpc.cluster.schedulers.slurm import associations, limits, tres
from computeai_hpc.cluster.schedulers.slurm.associations import Association, Kind
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, Partition
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.plan import Resources


class Quota(msgspec.Struct, frozen=True, kw_only=True):
    """One limit on an account, or on the user's share of it, and how much of the limit is used."""

    account: str
    is_yours_alone: bool
    kind: Kind
    resource: str
    limit: float
    used: float
    left: float

    @property
    def what(self) -> str:
        """Return the noun for what is limited, such as "GPU hours"."""
        if self.kind == "hours":
            return tres.describe_hours(self.resource)
        if self.kind == "each job":
            return f"{tres.describe(self.resource)} for each job"
        return tres.describe(self.resource)

    @property
    def whose(self) -> str:
        """Return the owner of the limit, in words."""
        return f"your share of {self.account}" if self.is_yours_alone else self.account

    def format_amount(self, amount: float) -> str:
        """Return an amount of what is limited as text."""
        return tres.format_amount("" if self.kind == "hours" else self.resource, amount)


def require_accounting(site: Site, what: str) -> None:
    """Raise an error unless the cluster keeps accounts. `what` names the things that need them."""
    if not site.scheduler.has_accounts:
        raise InputError(f"there is no Slurm here, so there are no {what}", fix="computeai clusters")
    if not site.cluster(FACTS_LIFETIME).accounting and not site.cluster(max_age=0).accounting:
        detail = "Slurm keeps accounts in slurmdbd, and AccountingStorageType does not name slurmdbd."
        raise InputError(f"this cluster keeps no accounts, so there are no {what}", detail, "ask the cluster's admin")


def read_associations(site: Site, max_age: float | None = None) -> list[Association]:
    """Return the associations that the user may see, from a cache that is at most `max_age` seconds old."""
    return query_cache.answer(
        site, "associations", list[Association], lambda: associations.query_for_user(site.user, site.environ), max_age
    )


def list_own_accounts(visible: list[Association]) -> list[str]:
    """Return the accounts of which the user is a member."""
    return sorted({association.account for association in visible if association.user})


def default_account(visible: list[Association]) -> str | None:
    """Return the account that Slurm charges if a job names none."""
    return next((association.account for association in visible if association.user and association.is_default), None)


def require_member(site: Site, project: str) -> None:
    """Raise an error unless the user is in this project. A cached "no" is checked with Slurm."""
    require_accounting(site, "projects")
    if project in list_own_accounts(read_associations(site)):
        return
    own = list_own_accounts(read_associations(site, max_age=0))
    if project in own:
        return
    meant = nearest(project, own)
    fix = f"--project {meant}" if meant else "ask an admin to add you"
    raise InputError(f'you are not in a project "{project}"', f"Yours: {', '.join(own) or 'none'}.", fix)


def list_for_account(visible: list[Association], account: str, partition: str | None = None) -> list[Quota]:
    """Return the user's own limits in an account, the account's limits, and those of the accounts above it."""
    own = _find_own_association(visible, account, partition)
    chain = associations.list_upwards(visible, account)
    if own:
        chain.insert(0, own)
    quotas = []
    for association in chain:
        for limit in association.limits:
            # The user's association already holds any limit for each job that it inherits.
            if limit.kind == "each job" and own and not association.user:
                continue
            quota = Quota(
                account=association.account,
                is_yours_alone=bool(association.user),
                kind=limit.kind,
                resource=limit.resource,
                limit=limit.limit,
                used=limit.used,
                left=max(0, limit.limit - limit.used),
            )
            quotas.append(quota)
    return quotas


def count_needs(parts: list[Resources]) -> tres.Amounts:
    """Return the least that Slurm will count for a job with these components."""
    total: tres.Amounts = {"jobs": 1}
    for part in parts:
        for name, amount in _count_resources(part).items():
            total[name] = total.get(name, 0) + amount
    return total


def check(site: Site, parts: list[Resources]) -> None:
    """Refuse a job that can never fit a quota. Slurm would take such a job, and let it wait for ever."""
    if not site.scheduler.has_accounts or not site.cluster().enforces_limits:
        return
    # A job is refused only on a fresh answer, since the quota may just have been raised.
    if not _list_exceeded(site, parts, max_age=None):
        return
    exceeded = _list_exceeded(site, parts, max_age=0)
    if not exceeded:
        return
    overridden = limits.list_set_by_qos(site.cluster(), parts[0], site.environ)
    for quota, need in exceeded:
        if (quota.kind, quota.resource) not in overridden:
            title = f"the job can never fit the quota of {quota.whose}"
            limit = quota.format_amount(quota.limit)
            detail = f"The limit on {quota.what} is {limit}, and it needs {quota.format_amount(need)}."
            raise InputError(title, detail, _suggest_fix(quota, parts[0], need))


def describe_blocking(site: Site, parts: list[Resources]) -> list[str]:
    """Return a sentence for each quota that has too little left for this job to start."""
    visible = read_associations(site, None if site.is_watching else 0)
    sentences = []
    for quota, need in _pair_with_needs(visible, parts):
        if need > quota.left:
            used = "spent" if quota.kind == "hours" else "in use"
            sentences.append(
                f"The quota of {quota.whose} on {quota.what} is {quota.format_amount(quota.limit)}; "
                f"{quota.format_amount(quota.used)} {used}, and it needs {quota.format_amount(need)}."
            )
    return sentences


def check_partitions(site: Site, asked: Resources) -> None:
    """Refuse a job whose partitions are closed to its account. Some releases would take it, and never start it."""
    if not site.scheduler.has_accounts or not asked.partition:
        return
    # A job is refused only on a fresh answer, since a partition may just have been opened.
    if not _find_barred_account(site, asked, fresh=False):
        return
    account = _find_barred_account(site, asked, fresh=True)
    if not account:
        return
    first = site.cluster().partition(asked.partition.split(",")[0])
    detail = ""
    if first and first.allowed_accounts:
        detail = f"The partition is kept for {', '.join(first.allowed_accounts)}."
    title = f'partition "{asked.partition}" is closed to {account}'
    raise InputError(title, detail, "another --partition or --project")


def _find_own_association(visible: list[Association], account: str, partition: str | None) -> Association | None:
    """Return the user's association in an account for this partition, or else the one for all partitions."""
    own = {
        association.partition: association
        for association in visible
        if association.user and association.account == account
    }
    return own.get(partition or "") or own.get("")


def _find_charged_account(visible: list[Association], asked: Resources) -> str:
    return (asked.account or default_account(visible) or "").lower()


def _count_resources(part: Resources) -> tres.Amounts:
    nodes = part.nodes or 1
    cpus_per_rank = part.cpus_per_task or 1
    cpus = part.ranks * cpus_per_rank
    megabytes_per_unit = part.memory_mb or 0
    memory_units = {"node": nodes, "cpu": cpus, "gpu": part.gpus}[part.memory_per]
    amounts: tres.Amounts = {"cpu": cpus, "mem": megabytes_per_unit * memory_units, "node": nodes, "gpu": part.gpus}
    if part.gpu_type:
        amounts[f"gpu:{part.gpu_type.lower()}"] = part.gpus
    for gres in part.other_gres:
        words = gres.split(":")
        per_node = int(words[-1]) if words[-1].isdecimal() else 1
        amounts[words[0]] = nodes * per_node
    return amounts


def _pair_with_needs(visible: list[Association], parts: list[Resources]) -> Iterator[tuple[Quota, float]]:
    """Yield each quota that applies to the job, with how much of it the job needs."""
    first = parts[0]
    needed = count_needs(parts)
    hours = (first.seconds or 0) / 3600
    for quota in list_for_account(visible, _find_charged_account(visible, first), first.partition):
        amount = needed.get(quota.resource)
        if amount:
            yield quota, amount * hours if quota.kind == "hours" else amount


def _list_exceeded(site: Site, parts: list[Resources], max_age: float | None) -> list[tuple[Quota, float]]:
    """Return the quotas that are too small for the job even when unused, each with what the job needs."""
    counts_hours_ahead = site.cluster().counts_hours_ahead
    return [
        (quota, need)
        for quota, need in _pair_with_needs(read_associations(site, max_age), parts)
        if need > quota.limit and (counts_hours_ahead or quota.kind != "hours")
    ]


def _suggest_fix(quota: Quota, asked: Resources, need: float) -> str:
    others = "another --project, or ask for a larger quota"
    if int(quota.limit) == 0:
        return others
    return f"{_suggest_smaller_job(quota, asked, need)}, or {others}"


def _suggest_smaller_job(quota: Quota, asked: Resources, need: float) -> str:
    if quota.kind == "hours":
        minutes = (asked.seconds or 0) / 60
        return f"--time {int(minutes * quota.limit / need)}m"
    most = int(quota.limit)
    resource = quota.resource.partition(":")[0]
    if resource == "gpu":
        return f"--gpus {asked.gpu_type}:{most}" if asked.gpu_type else f"--gpus {most}"
    if resource == "cpu":
        return f"--cpus-per-task {most // asked.ranks}" if most >= asked.ranks else "fewer ranks"
    if resource == "mem":
        return f"--mem {tres.format_amount('mem', most // (asked.nodes or 1))}"
    return "a smaller job"


def _find_barred_account(site: Site, asked: Resources, fresh: bool) -> str | None:
    """Return the job's account if it is certain that none of the job's partitions admits it."""
    cluster = site.cluster(0 if fresh else FACTS_LIFETIME)
    partitions = cluster.partitions_for(asked.partition)
    if not partitions or not cluster.accounting or not all(map(_restricts_accounts, partitions)):
        return None
    visible = read_associations(site, 0 if fresh else None)
    account = _find_charged_account(visible, asked)
    names = _list_names_for_admission(cluster, visible, account)
    if not account or not names or any(partition.admits(names) for partition in partitions):
        return None
    return account


def _list_names_for_admission(cluster: ClusterFacts, visible: list[Association], account: str) -> set[str]:
    """Return the names that stand for this account in a partition's lists, or none if PrivateData hides some."""
    if cluster.release < (23, 2):
        return {account}
    # From 23.02 on, an account in a partition's list stands for the accounts below it too.
    upwards = {association.account for association in associations.list_upwards(visible, account)}
    return upwards if "root" in upwards else set()


def _restricts_accounts(partition: Partition) -> bool:
    return bool(partition.allowed_accounts or partition.denied_accounts)
