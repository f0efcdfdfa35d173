"""How deep JSON may be, so that what one process stores, any other can read."""

from itertools import accumulate

from onbeat.model.errors import ConfigError

# Half of Python's recursion limit, which the depth of a value shares with its reader's own calls.
DEEPEST = 500

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


def check_nesting(json: bytes, what: str, *, wrapped: bool = False) -> None:
    """`wrapped` says that the outermost level only holds the values that count."""
    if json.count(b"[") + json.count(b"{") <= DEEPEST:
        return
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE)
    outside_strings = b"".join(marks.split(b'"')[::2])
    depth = max(accumulate(map(_STEPS.__getitem__, outside_strings)), default=0) - wrapped
    if depth > DEEPEST:
        raise _refusal(what, f"is nested {depth:,} levels deep")


def bottomless(what: str) -> ConfigError:
    """In place of a `RecursionError`."""
    return _refusal(what, "contains itself, or is nested beyond Python's recursion limit")


def _refusal(what: str, fault: str) -> ConfigError:
    return ConfigError(f"{what} {fault}; flatten it to {DEEPEST} levels or fewer")
