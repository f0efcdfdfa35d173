"""Reading and writing a job's memo, and what a run's end posts to memos."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from onbeat.model.definitions import encode
from onbeat.model.memos import (
    AnyLine,
    Backfill,
    Ended,
    Position,
    Retraction,
    RunNow,
    Terms,
    Upstream,
)
from onbeat.model.operations import Effects, Post
from onbeat.model.records import LIVE_STATES, Note, Run

_LINES: msgspec.json.Decoder[AnyLine] = msgspec.json.Decoder(AnyLine)
_NO_TERMS = Terms()


@dataclass
class Memo:
    position: Position = field(default_factory=Position)
    ended: list[Ended] = field(default_factory=list)
    upstream: list[Upstream] = field(default_factory=list)
    requests: list[RunNow | Backfill] = field(default_factory=list)
    # Lines of a later release, which are left for its nodes.
    unknown: list[str] = field(default_factory=list)

    def text(self) -> str:
        """`ended` is news, and is not kept."""
        position = [] if self.position == Position() else [self.position]
        return lines([*position, *self.upstream, *self.requests]) + "".join(self.unknown)


def read_memo(text: str) -> Memo:
    memo = Memo()
    for raw in filter(None, text.split("\n")):
        try:
            line = _LINES.decode(raw)
        except msgspec.DecodeError:
            memo.unknown.append(f"{raw}\n")
            continue
        match line:
            case Position():
                memo.position = line
            case Ended():
                memo.ended.append(line)
            case Upstream():
                memo.upstream.append(line)
            case Retraction():
                memo.requests.clear()
            case _:
                memo.requests.append(line)
    return memo


def lines(entries: Iterable[AnyLine]) -> str:
    return "".join(f"{encode(each)}\n" for each in entries)


def encode_terms(terms: Terms) -> str | None:
    return None if terms == _NO_TERMS else encode(terms)


@lru_cache(maxsize=1024)
def read_terms(text: str | None) -> Terms:
    try:
        return msgspec.json.decode(text, type=Terms) if text else _NO_TERMS
    except msgspec.DecodeError:
        return _NO_TERMS


def effects_of(outcome: Run, state: Note | None = None) -> Effects | None:
    """What must be written together with this outcome."""
    posts = []
    if outcome.terms and outcome.state not in LIVE_STATES:
        terms, finished = read_terms(outcome.terms), outcome.finished or 0
        if terms.turn:
            ended = Ended(terms.turn, outcome.started or finished, finished)
            posts.append(Post(outcome.job, lines([ended]), outcome.key or ""))
        if outcome.state == "succeeded":
            line = lines([Upstream(outcome.due, finished, terms.request)])
            posts += [Post(job, line) for job in terms.downstream]
    return Effects(tuple(posts), (state,) if state else ()) if posts or state else None
