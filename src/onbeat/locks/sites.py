"""Where the application's code called from."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple, Self

_PACKAGE = Path(__file__).parent.parent


class Site(NamedTuple):
    code: CodeType
    instruction: int
    line: int

    @classmethod
    def of_caller(cls) -> Self | None:
        frame = next(filter(_is_outside, _stack()), None)
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno) if frame else None

    def encloses(self, inner: Self) -> bool:
        """As in `outer(inner(...))`: the outer call runs later, but is written no further down."""
        later = self.code is inner.code and self.instruction > inner.instruction
        return later and self.line <= inner.line


def is_being_defined(function: object) -> bool:
    """Whether the caller is, or was called by, one of the decorators on this function's `def`."""
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return False
    last_line = max(line or 0 for *_, line in code.co_lines())
    return any(
        any(constant is code for constant in frame.f_code.co_consts)
        and code.co_firstlineno <= frame.f_lineno <= last_line
        for frame in _stack()
    )


def warn_caller(message: str) -> None:
    level = 2
    for frame in _stack():
        if _is_outside(frame):
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def _stack() -> Iterator[FrameType]:
    """The frames that led to the function that iterates over this."""
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def _is_outside(frame: FrameType) -> bool:
    return not Path(frame.f_code.co_filename).is_relative_to(_PACKAGE)
