"""Makes text from elsewhere safe to print."""

import re

_PASSWORDS = [
    # A message may have cut a long URL short, before its @.
    re.compile(r"(://[^\s/:]{0,256}:)(?:\S{1,1024}(?=@)|[^\s/]{1,1024}(?=\.\.\.))"),
    re.compile(r"((?:password|passwd|pwd|secret|token)=)[^\s&]+", re.IGNORECASE),
]


def without_passwords(text: str) -> str:
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def inert(text: str) -> str:
    """One line, with whatever a terminal would act on spelled out, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inert_lines(text: str) -> list[str]:
    return [inert(line.expandtabs()) for line in text.rstrip("\n").split("\n")]
