"""How far a run has got, and the text that stores keep for that."""

from typing import NamedTuple, Self


class Progress(NamedTuple):
    done: int | None = None
    total: int | None = None
    # Only a dataflow run has these.
    fetched: int | None = None
    failed: int | None = None

    @classmethod
    def read(cls, text: str | None) -> Self:
        parts = (text or "").split("/")[: len(cls._fields)]
        return cls(*(int(part) if part.isdecimal() else None for part in parts))

    @property
    def text(self) -> str:
        return "/".join("" if each is None else str(each) for each in self).rstrip("/")
