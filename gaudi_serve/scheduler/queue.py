"""The one queue of a cluster, which is fair between tenants by the tokens that they were served.

Tenants form a tree: the root, an account for each API key, and the users within an account. At
each level, the waiting tenant that was served least goes first.
"""

from __future__ import annotations

from typing import Any

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.ranking import Ranking

# How far past the queue's limits a tenant under its share may go. Anyone can make up new users,
# so they get less room than accounts.
_ACCOUNT_OVERFLOW = 2.0
_USER_OVERFLOW = 1.5


class _Tenant:
    """It exists while it has a job, waiting or running."""

    def __init__(self, name: str, parent: _Tenant | None) -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, _Tenant] = {}
        self.line: Ranking[Any] = Ranking()  # its children that wait; a user's are jobs
        self.num_waiting = 0
        self.num_waiting_tokens = 0
        self.running: set[Job] = set()
        self.crowding: set[_Tenant] = set()  # its children that run more than one job
        self.served = 0.0
        self.floor = 0.0  # where a child that starts to wait begins: idle time earns no credit

    def child(self, name: str) -> _Tenant:
        if name not in self.children:
            self.children[name] = _Tenant(name, self)
        return self.children[name]


class FairQueue:
    """A job goes `add`, `start`, and then `remove`, or `put_back` to start again."""

    def __init__(self) -> None:
        self.waiting_since: dict[Job, float] = {}  # longest first
        self._root = _Tenant("", None)
        self._users: dict[Job, _Tenant] = {}

    def __len__(self) -> int:
        return self._root.num_waiting

    @property
    def num_tokens(self) -> int:
        return self._root.num_waiting_tokens

    def longest_wait_s(self, now: float) -> float:
        return now - next(iter(self.waiting_since.values()), now)

    def first(self) -> Job:
        job: Job = self._root.line.first().line.first().line.first()
        return job

    def add(self, job: Job, now: float) -> None:
        self._users[job] = self._root.child(job.request.account).child(job.request.user)
        self._enter_line(job, now)

    def start(self, job: Job) -> None:
        self._leave_line(job)
        for tenant, parent in self._lineage(job):
            parent.floor = max(parent.floor, tenant.served)
            tenant.running.add(job)
            if len(tenant.running) > 1:
                parent.crowding.add(tenant)

    def put_back(self, job: Job, now: float) -> None:
        self._stop(job)
        self._enter_line(job, now)

    def remove(self, job: Job) -> None:
        if job in self.waiting_since:
            self._leave_line(job)
        else:
            self._stop(job)
        for tenant, parent in self._lineage(job):
            if not tenant.num_waiting and not tenant.running:
                del parent.children[tenant.name]
        del self._users[job]

    def charge(self, job: Job, num_tokens: int) -> None:
        for tenant, parent in self._lineage(job):
            tenant.served += num_tokens
            # What a newcomer would have been served, had it been there. Without this, an endless
            # run of newcomers would starve everyone who has been served at all.
            parent.floor += num_tokens / (len(parent.children) + 1)
            if tenant.num_waiting:
                parent.line.put(tenant, tenant.served)

    def rival(self, job: Job) -> Job | None:
        """The last running job of a tenant that has had, and holds, more than this job's."""
        for tenant, parent in reversed(self._lineage(job)):
            ahead = (other for other in parent.crowding if other.served > tenant.served)
            rival = max(ahead, key=_crowding, default=None)
            if rival and len(rival.running) > len(tenant.running) + 1:
                rival = max(rival.crowding, key=_crowding, default=rival)
                return max(rival.running, key=lambda running: running.rank)
        return None

    def exceeded_limit(self, job: Job, settings: QueueSettings) -> str | None:
        """The setting under which a job that was just added has to be refused, if any."""

        def fullness(tenant: _Tenant) -> tuple[float, str]:
            return max(
                (tenant.num_waiting / settings.max_num_queued_reqs, "max_num_queued_reqs"),
                (
                    tenant.num_waiting_tokens / settings.max_num_queued_tokens,
                    "max_num_queued_tokens",
                ),
            )

        total, limit = fullness(self._root)
        if total <= 1 or len(self) == 1:
            return None
        share = 1.0
        overflows = (_ACCOUNT_OVERFLOW, _USER_OVERFLOW)
        for (tenant, parent), overflow in zip(reversed(self._lineage(job)), overflows, strict=True):
            share /= len(parent.children)
            if fullness(tenant)[0] <= share and total <= overflow:
                return None
        return limit

    def _lineage(self, job: Job) -> tuple[tuple[_Tenant, _Tenant], ...]:
        """The job's user and then its account, each with its parent."""
        account = self._root.children[job.request.account]
        return (self._users[job], account), (account, self._root)

    def _enter_line(self, job: Job, now: float) -> None:
        self.waiting_since[job] = now
        self._users[job].line.put(job, job.rank)
        for tenant, parent in self._lineage(job):
            if not tenant.num_waiting:
                tenant.served = max(tenant.served, parent.floor)
                parent.line.put(tenant, tenant.served)
        self._count_waiting(job, +1)

    def _leave_line(self, job: Job) -> None:
        del self.waiting_since[job]
        self._users[job].line.discard(job)
        self._count_waiting(job, -1)
        for tenant, parent in self._lineage(job):
            if not tenant.num_waiting:
                parent.line.discard(tenant)

    def _count_waiting(self, job: Job, change: int) -> None:
        for tenant in (*self._lineage(job)[0], self._root):
            tenant.num_waiting += change
            tenant.num_waiting_tokens += change * len(job.token_ids)

    def _stop(self, job: Job) -> None:
        for tenant, parent in self._lineage(job):
            tenant.running.remove(job)
            if len(tenant.running) <= 1:
                parent.crowding.discard(tenant)


def _crowding(tenant: _Tenant) -> tuple[int, str]:
    return len(tenant.running), tenant.name
