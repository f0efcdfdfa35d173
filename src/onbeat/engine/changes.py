"""Tells listeners of changes to jobs, whichever process made them."""

from threading import Lock

from onbeat.engine.herald import Herald
from onbeat.engine.presence import Presence
from onbeat.model.definitions import Plan
from onbeat.model.events import JobChanged
from onbeat.policies import news
from onbeat.policies.deploys import plan_of
from onbeat.stores.protocols import all_jobs


class ChangeWatch:
    def __init__(self, presence: Presence, herald: Herald) -> None:
        self._presence = presence
        self._herald = herald
        self._plans: dict[str, Plan] | None = None
        self._revision: int | None = None
        self._lock = Lock()

    def look(self) -> None:
        """The first look only notes how things are."""
        with self._lock:
            revision = self._presence.revision
            unchanged = self._plans is not None and revision == self._revision
            if unchanged or not self._herald.emitter.hears(JobChanged):
                return
            jobs = all_jobs(self._presence.store)
            plans = {job.name: plan for job in jobs if (plan := plan_of(job))}
            if self._plans is not None:
                self._herald.announce(news.of_catalog(self._plans, plans))
            self._plans, self._revision = plans, revision
