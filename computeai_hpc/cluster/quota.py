"""What Slurm's limits on an account mean for a job. Slurm enforces them; we only say so early, and in words."""

from collections.abc import Iterator

import msgspec

from computeai_hpc.cluster import query_cache
from computeai_hpc.cluster.schedulers.slurm import associations, limits, tres
from computeai_hpc.cluster.schedulers.slurm.associations import Association, Kind
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.plan import Resources


class Quota(msgspec.Struct, frozen=True, kw_only=True):
    account: str
    is_yours_alone: bool
    kind: Kind
    resource: str
    limit: float
    used: float
    left: float

    @property
    def what(self) -> str:
        noun = tres.label(self.resource)
        return {"hours": f"{noun.removesuffix('s')} hours", "each job": f"{noun} for each job"}.get(self.kind, noun)

    @property
    def whose(self) -> str:
        return f"your share of {self.account}" if self.is_yours_alone else self.account

    def shown(self, amount: float) -> str:
        return tres.shown("" if self.kind == "hours" else self.resource, amount)


def require_accounting(site: Site, what: str) -> None:
    if not site.scheduler.has_accounts:
        raise InputError(f"there is no Slurm here, so there are no {what}", fix="computeai clusters")
    if not site.cluster(FACTS_LIFETIME).accounting and not site.cluster(max_age=0).accounting:
        detail = "Slurm keeps them in slurmdbd, and AccountingStorageType does not name it."
        raise InputError(f"this cluster keeps no accounts, so there are no {what}", detail, "ask its admin")


def known(site: Site, max_age: float | None = None) -> list[Association]:
    return query_cache.answer(
        site, "associations", list[Association], lambda: associations.query_for_user(site.user, site.environ), max_age
    )


def mine(every: list[Association]) -> list[str]:
    return sorted({one.account for one in every if one.user})


def default_account(every: list[Association]) -> str | None:
    return next((one.account for one in every if one.user and one.is_default), None)


def require_member(site: Site, project: str) -> None:
    require_accounting(site, "projects")
    if project not in mine(known(site)) and project not in (own := mine(known(site, 0))):
        fix = f"--project {meant}" if (meant := nearest(project, own)) else "ask an admin to add you"
        raise InputError(f'you are not in a project "{project}"', f"Yours: {', '.join(own) or 'none'}.", fix)


def list_for_account(every: list[Association], account: str, partition: str | None = None) -> list[Quota]:
    """The user's own limits in it, its own, and those of the accounts above it."""
    own = [one for one in every if one.user and one.account == account and one.partition in ("", partition)]
    own = sorted(own, key=lambda one: one.partition)[-1:]
    return [
        Quota(
            account=one.account,
            is_yours_alone=bool(one.user),
            kind=limit.kind,
            resource=limit.resource,
            limit=limit.limit,
            used=limit.used,
            left=max(0, limit.limit - limit.used),
        )
        for one in (*own, *associations.lineage(every, account))
        for limit in one.limits
        # A user's association already holds the limit for each job that it inherits.
        if limit.kind != "each job" or one.user or not own
    ]


def needs(parts: list[Resources]) -> tres.Amounts:
    """The least that Slurm will count."""
    total: tres.Amounts = {"jobs": 1}
    for part in parts:
        nodes, cpus = part.nodes or 1, part.ranks * (part.cpus_per_task or 1)
        memory = (part.memory_mb or 0) * {"node": nodes, "cpu": cpus, "gpu": part.gpus}[part.memory_per]
        own = {"cpu": cpus, "mem": memory, "node": nodes, "gpu": part.gpus}
        own |= {f"gpu:{part.gpu_type.lower()}": part.gpus} if part.gpu_type else {}
        for words in (gres.split(":") for gres in part.other_gres):
            own[words[0]] = nodes * (int(words[-1]) if words[-1].isdecimal() else 1)
        total |= {name: total.get(name, 0) + amount for name, amount in own.items()}
    return total


def _against(every: list[Association], parts: list[Resources]) -> Iterator[tuple[Quota, float]]:
    first, wanted = parts[0], needs(parts)
    for quota in list_for_account(every, (first.account or default_account(every) or "").lower(), first.partition):
        if amount := wanted.get(quota.resource, 0):
            yield quota, amount * ((first.seconds or 0) / 3600 if quota.kind == "hours" else 1)


def _impossible(site: Site, parts: list[Resources], max_age: float | None) -> list[tuple[Quota, float]]:
    # Only with "safe" does Slurm hold a job whose time would overrun the hours.
    is_safe = site.cluster().counts_hours_ahead
    found = _against(known(site, max_age), parts)
    return [(quota, need) for quota, need in found if need > quota.limit and (is_safe or quota.kind != "hours")]


def _fix(quota: Quota, asked: Resources, need: float) -> str:
    most, kind = int(quota.limit), quota.resource.partition(":")[0]
    smaller = {
        "gpu": f"--gpus {asked.gpu_type + ':' if asked.gpu_type else ''}{most}",
        "cpu": f"--cpus-per-task {most // asked.ranks}" if most >= asked.ranks else "fewer ranks",
        "mem": f"--mem {tres.shown('mem', most // (asked.nodes or 1))}",
    }.get(kind, "a smaller job")
    if quota.kind == "hours":
        smaller = f"--time {int((asked.seconds or 0) / 60 * quota.limit / need)}m"
    return f"{smaller}, or " * bool(most) + "another --project, or ask for a larger quota"


def check(site: Site, parts: list[Resources]) -> None:
    """Slurm would take such a job, and let it wait for ever."""
    if not site.scheduler.has_accounts or not site.cluster().enforces_limits:
        return
    if _impossible(site, parts, None) and (found := _impossible(site, parts, 0)):
        overridden = limits.set_by_qos(site.cluster(), parts[0], site.environ)
        for quota, need in (pair for pair in found if (pair[0].kind, pair[0].resource) not in overridden):
            detail = f"The limit on {quota.what} is {quota.shown(quota.limit)}, and it needs {quota.shown(need)}."
            raise InputError(f"the job can never fit the quota of {quota.whose}", detail, _fix(quota, parts[0], need))


def in_the_way(site: Site, parts: list[Resources]) -> list[str]:
    """The limits for which a job waits."""
    return [
        f"The quota of {quota.whose} on {quota.what} is {quota.shown(quota.limit)}; "
        f"{quota.shown(quota.used)} {'spent' if quota.kind == 'hours' else 'in use'}, and it needs {quota.shown(need)}."
        for quota, need in _against(known(site, None if site.is_watching else 0), parts)
        if need > quota.left
    ]


def check_partitions(site: Site, asked: Resources) -> None:
    """Some releases take a job into a partition that is closed to its account, and never start it."""

    def closed(max_age: float) -> str | None:
        cluster = site.cluster(max_age)
        named = [p for p in cluster.partitions if p.name in (asked.partition or "").split(",")]
        if not named or not cluster.accounting or not all(p.allowed_accounts or p.denied_accounts for p in named):
            return None
        every = known(site, 0 if max_age == 0 else None)
        account = (asked.account or default_account(every) or "").lower()
        # From 23.02 on, an account's place in the list is its children's too.
        above = [one.account for one in associations.lineage(every, account)] * (cluster.release >= (23, 2))
        is_hidden = cluster.release >= (23, 2) and "root" not in above  # by PrivateData
        return None if not account or is_hidden or any(p.admits({account, *above}) for p in named) else account

    if site.scheduler.has_accounts and asked.partition and closed(FACTS_LIFETIME) and (account := closed(0)):
        pool = site.cluster().partition(asked.partition.split(",")[0])
        detail = f"It is kept for {', '.join(pool.allowed_accounts)}." if pool and pool.allowed_accounts else ""
        title = f'partition "{asked.partition}" is closed to {account}'
        raise InputError(title, detail, "another --partition or --project")
