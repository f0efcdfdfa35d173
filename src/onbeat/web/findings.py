"""The doctor's findings for pages, which must not wait for a whole examination."""

import time

from onbeat.admin import Admin
from onbeat.admin.insights import FindingRecord
from onbeat.model.errors import StoreError
from onbeat.web.recent import Recent
from onbeat.web.tokens import log

# Seconds. Findings also stay fresh for this many times as long as they took to get.
_FRESH, _THRIFT = 5, 40
_USABLE = 60


class Findings:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._fresh_for: float = _FRESH
        self._recent = Recent(self._examine, "onbeat-console-doctor")

    def latest(self, wait: float | None) -> list[FindingRecord] | None:
        """None if there are no usable ones after `wait` seconds. Without a limit, errors rise."""
        if (fresh := self._recent.within(self._fresh_for)) is not None:
            return fresh
        examination = self._recent.refresh()
        if (usable := self._recent.within(_USABLE)) is not None:
            return usable
        try:
            return examination.result(wait)
        except Exception:
            if wait is None:
                raise
            return None

    def _examine(self) -> list[FindingRecord]:
        began = time.monotonic()
        try:
            findings = self._admin.doctor()
        except StoreError:
            raise
        except Exception:
            # Often nobody is waiting for the result.
            log.exception("the doctor failed")
            raise
        self._fresh_for = min(max(_FRESH, (time.monotonic() - began) * _THRIFT), _USABLE / 2)
        return findings
