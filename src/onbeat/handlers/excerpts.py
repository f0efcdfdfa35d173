"""What the history keeps of a command's output or an HTTP reply."""

from onbeat.handlers.failures import storable
from onbeat.handlers.secrets import Secrets

MOST_KEPT = 8 * 1024


class Excerpt:
    """The end of a stream, or its beginning, in a fixed amount of memory."""

    def __init__(self, secrets: Secrets, *, tail: bool) -> None:
        self._secrets = secrets
        self._tail = tail
        self._room = MOST_KEPT + secrets.longest
        self._data = b""
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._tail:
            self._data = (self._data + chunk[-self._room :])[-self._room :]
        else:
            self._data += chunk[: self._room - len(self._data)]

    def text(self) -> str:
        start = max(len(self._data) - MOST_KEPT, 0) if self._tail else 0
        kept = self._secrets.scrub(self._data, start, start + MOST_KEPT)
        text = storable(kept.replace(b"\0", b"\xff").decode(errors="replace"))
        if self._size <= MOST_KEPT:
            return text
        gap = f"[{self._size - MOST_KEPT:,} bytes left out]"
        return f"{gap}\n{text}" if self._tail else f"{text}\n{gap}"
