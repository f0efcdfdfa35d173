"""Errors that have an HTTP status of their own, and the JSON of every error."""

from collections.abc import Mapping

from msgspec import Struct


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})


class Problem(Struct, frozen=True):
    """What went wrong, with the remedy. `details` has each mistake, if there are several."""

    error: str
    details: list[str]
