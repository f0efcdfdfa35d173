"""Where alerts go, and the message that a channel gets.

A channel is an Apprise URL. Any part of one may be secret, so URLs never leave this file, and what
libraries log during a send is withheld.

Logs name a channel by its position and scheme. In messages, characters that a chat service would
take for a mention or a link are replaced by their full-width forms.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from hashlib import pbkdf2_hmac
from inspect import signature
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

from onbeat._alerts.storage import Notice, Notification
from onbeat._core.errors import ConfigError, missing_extra, pluralize
from onbeat._core.runtime import cached_property
from onbeat._core.time import from_epoch

_VARIABLE = "ONBEAT_ALERTS"
_SCHEME = re.compile(r"[a-z][a-z0-9]{0,19}://", re.IGNORECASE)
# A URL may itself hold commas and spaces, as between recipients.
_BETWEEN_URLS = re.compile(r"[\s,;]+(?=[a-z0-9]+://)", re.IGNORECASE)
_STATUS = re.compile(r"\berror=([1-5]\d\d)\b")

# The loggers that may quote a URL, and what they have logged during this thread's send.
_LIBRARIES = ("apprise", "urllib3", "requests", "oauthlib")
_withheld: ContextVar[list[logging.LogRecord] | None] = ContextVar("withheld", default=None)

_MOST_SHOWN = 10
_LONGEST_TITLE = 150
_LONGEST_LINE = 600
_LABELS = {
    "died": "Nodes that died",
    "stalled": "Stalled nodes",
    "crashing": "Jobs that kill their nodes",
    "failed": "Jobs that failed",
    "lost": "Jobs that lost a run",
    "overdue": "Overdue jobs",
    "unserved": "Jobs with no node",
    "starved": "Locks that are always skipped",
    "slow": "Jobs that ran long",
    "recovered": "Recovered",
}
# What some chat service takes for a mention, a tag, a link or emphasis, even in plain text.
_MARKUP = re.compile(r"[@<>\[\]*`~|\\]|:(?=//)|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_TO_FULL_WIDTH = 0xFEE0


class AlertMessage(NamedTuple):
    """What a channel is sent."""

    title: str
    body: str
    # Apprise's type of notification, which some services show as a colour or an icon.
    tone: Literal["failure", "warning", "success"]


class AlertChannel:
    """One Apprise URL. Logs and errors call it by its `name`, which is its position and scheme."""

    def __init__(self, url: str, position: int) -> None:
        self._url = url
        scheme = _SCHEME.match(url)
        self.name = f"alert URL {position}" + (f" ({scheme[0]}...)" if scheme else "")

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @cached_property
    def id(self) -> str:
        """A hash that stands for the URL in the store.

        It is short and slow to compute, so that it gives no password away.
        """
        url = self._url.encode(errors="backslashreplace")
        return pbkdf2_hmac("sha256", url, b"onbeat alerts", 10_000, 4).hex()

    def check(self) -> None:
        """Raise `ConfigError` unless Apprise is installed and accepts the URL."""
        apprise = _import_apprise()
        service = None
        with _withholding_logs(), suppress(Exception):
            service = self._service(apprise)
        if service is None:
            raise ConfigError(
                f"Apprise does not accept {self.name}; write it like slack://xoxb-1-TOKEN/ops or "
                "jsons://HOST/PATH. `apprise --dry-run -vv -b test URL` says what is wrong"
            )

    def send(self, message: AlertMessage) -> str | None:
        """Send a message, which blocks. Return None, or why it failed in words with no secret."""
        apprise = _import_apprise()
        with _withholding_logs() as records:
            try:
                sender = apprise.Apprise(self._service(apprise))
                if sender.notify(message.body, message.title, message.tone, body_format="text"):
                    return None
            except Exception as error:
                return f"Apprise raised {type(error).__name__}"
        return _failure_reason(records)

    def _service(self, apprise: ModuleType) -> Any:
        """Build Apprise's object for the URL: a new one, as a send may still hang in the last."""
        # Or Apprise would send from its pool, whose threads keep a process from exiting.
        inline: dict[str, object] = {"async_mode": False}
        if "service_timeout" in signature(apprise.AppriseAsset).parameters:
            inline["service_timeout"] = 0
        service = apprise.Apprise.instantiate(self._url, apprise.AppriseAsset(**inline))
        # A message that is too long for the service would be refused at every try.
        if service is not None and service.overflow_mode == apprise.OverflowMode.UPSTREAM:
            service.overflow_mode = apprise.OverflowMode.TRUNCATE
        return service


class Channels:
    """The channels of one watcher. With none, it is falsy, and nothing needs watching."""

    def __init__(self, channels: Iterable[AlertChannel] = ()) -> None:
        self._channels = tuple(channels)

    @classmethod
    def checked(cls, urls: str | Iterable[str] | None, option: str = "alerts") -> Self:
        """Check URLs, without sending anything. None stands for those in `$ONBEAT_ALERTS`.

        `option` is what a `ConfigError` calls them.
        """
        if urls is None:
            option = f"${_VARIABLE}"
            urls = os.environ.get(_VARIABLE, "").strip() or ()
        distinct = dict.fromkeys(_split_urls(urls))
        channels = [AlertChannel(url, position) for position, url in enumerate(distinct, 1)]
        for channel in channels:
            try:
                channel.check()
            except ConfigError as error:
                raise ConfigError(f"{option}: {error}") from None
        return cls(channels)

    def __iter__(self) -> Iterator[AlertChannel]:
        return iter(self._channels)

    def __len__(self) -> int:
        return len(self._channels)


def _split_urls(urls: object) -> Iterator[str]:
    """Yield each URL of a text or of a list of texts."""
    if isinstance(urls, str | bytes | dict) or not isinstance(urls, Iterable):
        urls = [urls]
    for text in urls:
        if not isinstance(text, str):
            raise ConfigError(
                f"alerts holds a value of type {type(text).__name__}; give Apprise URLs as text, "
                'such as ["slack://xoxb-1-TOKEN/ops"]'
            )
        if not text.strip():
            raise ConfigError("an alert URL is empty; give an Apprise URL, or leave it out")
        yield from _BETWEEN_URLS.split(text.strip())


def _import_apprise() -> ModuleType:
    try:
        import apprise
    except ImportError:
        raise missing_extra("sending needs Apprise", "alerts") from None
    return apprise


def _failure_reason(records: list[logging.LogRecord]) -> str:
    """Say why a send failed, from what Apprise logged, without quoting any of that."""
    logged = " ".join(each.getMessage() for each in records if each.levelno >= logging.WARNING)
    if status := _STATUS.search(logged):
        return f"the service answered with status {status[1]}"
    if "connection error" in logged.lower():
        return "the service could not be reached, or did not answer in time"
    return "the service did not take it"


@contextmanager
def _withholding_logs() -> Iterator[list[logging.LogRecord]]:
    """Keep what the sending libraries log during the block out of the logs, and yield it.

    The application's own use of those libraries is logged as ever.
    """
    # A logger's filters do not apply to its children.
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.startswith(_LIBRARIES) and isinstance(logger, logging.Logger):
            logger.addFilter(_withhold)
    records: list[logging.LogRecord] = []
    token = _withheld.set(records)
    try:
        yield records
    finally:
        _withheld.reset(token)


def _withhold(record: logging.LogRecord) -> bool:
    """A logging filter, which lets a record pass only outside `_withholding_logs`."""
    if (records := _withheld.get()) is not None:
        records.append(record)
    return records is None


# From notices to a message


def notification_of(notices: Sequence[Notice]) -> Notification:
    """Reduce the notices of one evaluation to their counts and a sample, for the store."""
    return Notification(dict(Counter(notice.kind for notice in notices)), _sample(notices))


def message_of(notifications: Sequence[Notification], dropped: int, namespace: str) -> AlertMessage:
    """Write one message for these notifications. `dropped` earlier ones are no longer kept."""
    counts = sum((Counter(each.counts) for each in notifications), Counter[str]())
    shown = _sample([notice for each in notifications for notice in each.notices])
    lines = [_line(notice) for notice in shown]
    if unshown := counts.total() - len(shown):
        # The totals come first, because a service may cut a message short.
        kinds = [kind for kind in dict.fromkeys([*_LABELS, *counts]) if counts[kind]]
        totals = [f"{_LABELS.get(kind, kind)}: {counts[kind]:,}" for kind in kinds]
        lines = [*totals, "", *lines, f"And {unshown:,} more, which the console shows."]
    if dropped:
        lines.append(f"{pluralize(dropped, 'earlier message')} could not be delivered in time.")
    subject = shown[0].headline if counts.total() == len(shown) == 1 else _counts_text(counts)
    source = "onbeat" if namespace == "default" else f"onbeat ({namespace})"
    return AlertMessage(
        title=plain_text(f"{source}: {subject}", _LONGEST_TITLE),
        body="\n".join(plain_text(line, _LONGEST_LINE) for line in lines),
        tone=_tone(counts, dropped),
    )


def plain_text(text: str, longest: int) -> str:
    """Return one line that no service acts on. Markup takes its readable full-width form."""
    text = "".join(char if char.isprintable() else " " for char in text)
    text = text if len(text) <= longest else f"{text[: longest - 3]}..."
    return _MARKUP.sub(lambda found: chr(ord(found[0]) + _TO_FULL_WIDTH), text)


def _sample(notices: Sequence[Notice]) -> list[Notice]:
    """Pick the latest of each kind by turns, so that a flood of one kind hides no other."""
    later_of_kind = Counter[str]()
    ranked = []
    for index, notice in reversed(list(enumerate(notices))):
        ranked.append((later_of_kind[notice.kind], index))
        later_of_kind[notice.kind] += 1
    chosen = sorted(index for _, index in sorted(ranked)[:_MOST_SHOWN])
    return [notices[index] for index in chosen]


def _line(notice: Notice) -> str:
    line = f"{from_epoch(notice.at):%Y-%m-%d %H:%M:%S} UTC: {notice.headline}."
    return f"{line} {notice.detail}".rstrip()


def _counts_text(counts: Counter[str]) -> str:
    recovered = counts["recovered"]
    alerts = pluralize(counts.total() - recovered, "alert")
    if not recovered:
        return alerts
    if recovered == counts.total():
        return f"{recovered:,} recovered"
    return f"{recovered:,} recovered, {alerts}"


def _tone(counts: Counter[str], dropped: int) -> Literal["failure", "warning", "success"]:
    if counts.keys() - {"recovered", "slow"}:
        return "failure"
    return "warning" if "slow" in counts or dropped else "success"
