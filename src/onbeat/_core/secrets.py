"""Finds what must not be shown, and masks it.

A secret is told from a setting by its variable's name, or by its place in a command or URL.

The data of an application's users is likewise kept out of logs, metric labels and alerts.
"""

import logging
import re
import traceback
from collections.abc import Iterator

MASK = "***"

_PASSWORDS = [
    # A message may have cut a long URL short, before its @.
    re.compile(r"(://[^\s/:]{0,256}:)(?:\S{1,1024}(?=@)|[^\s/]{1,1024}(?=\.\.\.))"),
    re.compile(r"((?:password|passwd|pwd|secret|token)=)[^\s&]+", re.IGNORECASE),
]

# In a name whose words are joined by `_`. The first may end a word, as in PGPASSWORD.
_SECRET_WORDS = (
    "pass(?:word|wd|phrase|code)|secret|token|credentials?|webhook"
    "|(?:api|app|auth|access|secret|private)key|(?:ssh|db|pg|ftp|mail|mysql|smtp)pass"
    "|(?<![a-z])(?:auth|authorization|cookie|keys?|otp|pass|pin|pwd?|salt|sig|signature)"
)
_SECRET_WORD = re.compile(f"(?:{_SECRET_WORDS})(?![a-z])")
# As the last word of a name, they say what or where something is.
_SETTING_WORD = re.compile(
    "(?<![a-z])(?:addr|address|app|branch|bucket|count|date|days?|db|dir|directory|domain|enabled"
    "|env|environment|file|folder|format|home|hosts?|id|interval|label|lang|length|level|limit"
    "|locale|method|mode|namespace|path|prefix|profile|project|provider|region|root|schema|server"
    "|service|shell|size|sock|socket|stage|stdin|table|tag|term|timeout|timezone|tmpdir|ttl|type|tz"
    "|version|zone|(?:db|host|log|user)?name|(?:pg)?(?:database|host|port|user))$"
)
# Its last word says whose secret it is, as in DB_PASSWORD_ROOT. Vault's SECRET_ID is a password.
_OWNED_SECRET = re.compile(
    "(?:password|passwd|secret)_(?:app|database|db|root|server|service|user)$|secret_id$"
)
# Keys of tables and caches. They hold words such as `name`, which results are full of.
_PLAIN_KEY = re.compile(
    "(?<![a-z])(?:cache|foreign|idempotency|object|partition|range|shard|sort|unique)_keys?$"
)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?[0-9]{1,5}(?:\.[0-9]{1,3})?")
# Long, and of letters and digits, as generated keys are.
_GENERATED = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
)

# A shell's word, or a value in JSON, without its quotes. What a shell fills in is no literal.
_VALUE = re.compile(
    r"""'(?!\$\{)([^'\s][^']{0,1024}+)'|"([^"$`\s][^"]{0,1024}+)\""""
    r"""|['"]?([^\s'"$`;&|<>][^\s'";&|<>]{0,1024})"""
)
_NAMED = re.compile(
    r"""(?<![\w{$/.-])(?:([\w.-]{1,64}+)["']?(?:=|:(?!//) ?)|(--[\w.-]{1,64}+) ++(?!-))"""
)
_SCHEME = re.compile(r"(?:bearer|basic|token) +", re.IGNORECASE)
# It goes on past a backslash at a line's end, past what is quoted, and past the & of 2>&1.
_SIMPLE_COMMAND = re.compile(
    r"""(?:\\.|'[^']{0,4096}+'|"(?:\\.|[^"\\]){0,4096}+"|[<>]&|[^\n;&|])++""", re.DOTALL
)
# Programs, each with the option that gives it a password.
_PASSWORD_OPTIONS = [
    (re.compile(rf"\b(?:{program})\s"), re.compile(rf"""(?<=[\s'"]){option}"""))
    for program, option in {
        r"(?:mysql|mariadb)[\w-]{0,20}|7z[ar]?|(?:un)?rar": r"-p",
        r"sshpass|mongo\w{0,20}|(?:docker|podman|az|oc) login": r"-p *",
        r"redis-cli|valkey-cli": r"-a +",
        r"sqlcmd|bcp|(?:un)?zip|mosquitto_[ps]ub": r"-P *",
        r"ldap\w{1,20}": r"-w *",
        r"curl": r"""(?:-[a-zA-Z]{0,8}[uU] *|--(?:proxy-)?user +)['"]?[^\s:]{0,256}+:""",
    }.items()
]
# Each ends where a secret begins.
_SECRET_PREFIXES = [
    # Of any program, unless it reads as an option, a port or a path: -print, -p5432.
    re.compile(r"""(?<![^\s'"])-p(?![a-z_-]{0,9}0?(?![^\s'";=])|[0-9:.]+(?!\w)|[/.~=])"""),
    re.compile(r"\b(?:bearer|basic) (?=[\w.~+/=-]{8})", re.IGNORECASE),
]
_URL = re.compile(
    r"""(?P<scheme>(?<![\w+])[A-Za-z][\w+]{0,32})://(?:(?P<credentials>[^\s/]{1,2048})@)?"""
    r"""(?P<host>[^\s/?#'"]*)(?P<path>[^\s?#'";|<>]*)(?P<query>\?[^\s'"]+)?"""
)
# As curl and wget take it.
_URL_WITHOUT_SCHEME = re.compile(
    r"""(?<![^\s'"])(?P<host>(?:[a-z0-9-]{1,63}+\.){1,8}[a-z]{2,24}+(?::[0-9]{1,5})?)"""
    r"""(?P<path>/[^\s?#'";|<>]*)"""
)
_FETCHER = re.compile(r"\b(?:curl|wget)\s")
_WEBHOOKS = re.compile(r"hook|^(?:services|ping|push|triggers?)$", re.IGNORECASE)
_PLAIN_PIECE = re.compile(r"[A-Z]?[a-z]{1,15}(?:[A-Z][a-z]{2,15}){0,3}|[A-Z]{1,5}|v?[0-9]{0,6}")
_REFERENCE = re.compile(r"\$\{\w+\}|\$\w+|\*\*\*")

# A name's first word stays, as in "welcome-ann@example.com", though an address may have a hyphen.
_ADDRESS = re.compile(r"(^\w+-)?[\w.%+-]+(?:'[\w.%+-]+)?@[\w-]+(?:\.[\w-]+)+")


def is_secret_name(name: str) -> bool:
    """Whether the name of a variable, header or option suggests a secret.

    `PGPASSWORD` and `X-Api-Key` do, but `TOKEN_FILE` does not.
    """
    words = _words_in(name)
    if _OWNED_SECRET.search(words):
        return True
    if name == "PWD" or _SETTING_WORD.search(words) or words.endswith(("auth_url", "token_url")):
        return False
    return bool(_SECRET_WORD.search(words))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable has a secret's name, and a value that is more than a switch."""
    return is_secret_name(name) and not _SWITCH.fullmatch(value)


def is_setting(name: str, value: str) -> bool:
    """Whether a variable is plainly no secret, such as `DB_HOST`, or any that holds `true`."""
    if name in ("HOME", "PATH", "PWD") or _SWITCH.fullmatch(value):
        return True
    words = _words_in(name)
    if _SECRET_WORD.search(words) or "hook" in words or "\n" in value or _GENERATED.search(value):
        return False
    return bool(_SETTING_WORD.search(words) or _SMALL_NUMBER.fullmatch(value))


def secrets_in(text: str) -> Iterator[str]:
    """What looks like a secret that is written out in a command, a URL or a document."""
    for start, end in _secret_spans(text):
        yield text[start:end]


def without_secrets(text: str) -> str:
    """Mask whatever `secrets_in` finds, and a key that stands in a URL in place of its user."""
    spans = [*_secret_spans(text)]
    for url in _URL.finditer(text):
        if url["credentials"] and ":" not in url["credentials"] and "http" in url["scheme"].lower():
            spans.append(url.span("credentials"))
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            parts += text[done:start], MASK
        done = max(done, end)
    return "".join(parts) + text[done:]


def listed_command(command: str) -> str:
    """A command as listings show it.

    It is cut off at the first secret, as only a shell could tell where that value ends.
    """
    command = _URL.sub(_listed_match, command)
    start = min((start for start, _ in _secret_spans(command)), default=None)
    return command if start is None else command[:start].rstrip("'\"") + MASK


def listed_url(url: str) -> str:
    """A URL as listings show it, without its credentials and query.

    Its path is cut off at the first part that is no plain word.
    """
    address = re.sub(r"(?<=://)[^\s/]{1,2048}@", "", re.split("[?#]", url)[0])
    # A reference may stand for the scheme and the host.
    origin, path = re.split(r"(?<![:/])(?=/)|$", address, maxsplit=1)
    return origin + _listed_path(origin, path)


def without_passwords(text: str) -> str:
    """Replace the passwords in URLs, and in pairs such as `token=...`, with `***`."""
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def log_failure(log: logging.Logger, message: str, error: BaseException) -> None:
    """Log an error of the application's code, as masked text if its traceback shows a password."""
    text = "".join(traceback.format_exception(error))
    if (masked := without_passwords(text)) == text:
        log.error("%s", message, exc_info=error)
    else:
        log.error("%s\n%s", message, masked)


def without_addresses(text: str) -> str:
    """`text` with `*` in the place of each e-mail address."""
    return _ADDRESS.sub(r"\1*", text) if "@" in text else text


def without_message(reason: str) -> str:
    """A failure's kind, such as an exception's type, without its message, which may quote data."""
    kind, colon, _ = reason.partition(": ")
    # What follows "interrupted" is the node's own text.
    return f"{kind}: (hidden)" if colon and kind != "interrupted" else reason


def logged_name(name: str, template: str | None = None) -> str:
    """What a log or a message calls a lock. A filled-in name would repeat the arguments."""
    return without_addresses(template or name)


def _words_in(name: str) -> str:
    """A name's words, in lower case and joined by `_`.

    A key that opens nothing, such as a cache key, becomes "label", which marks a setting.
    """
    words = "_".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    plain = _PLAIN_KEY.sub("label", words)
    return words if _SECRET_WORD.search(plain) else plain


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each secret in `text`."""
    for start in _secret_starts(text):
        after_quote = start + 1 if text.startswith(("'", '"'), start) else start
        if scheme := _SCHEME.match(text, after_quote):
            start = scheme.end()
        if value := _VALUE.match(text, start):
            group = value.lastindex or 0
            if value[group] != MASK and not _SWITCH.fullmatch(value[group]):
                yield value.span(group)
    for url in _URL.finditer(text):
        user, colon, password = (url["credentials"] or "").partition(":")
        if password and not password.startswith("$"):
            yield url.start("credentials") + len(user + colon), url.end("credentials")
        if url["scheme"].lower() in ("http", "https"):
            yield from _keys_in_path(url)
    if fetcher := _FETCHER.search(text):
        for url in _URL_WITHOUT_SCHEME.finditer(text, fetcher.end()):
            yield from _keys_in_path(url)


def _secret_starts(text: str) -> Iterator[int]:
    """Where a secret's value may begin."""
    for lead in _SECRET_PREFIXES:
        yield from (found.end() for found in lead.finditer(text))
    for found in _NAMED.finditer(text):
        name = found[1] or found[2]
        # A bare `key` is as often a file's or a sort's, and `--no-password` takes no value.
        is_doubtful = name.lstrip("-").lower() in ("key", "keys") or name.startswith("--no-")
        if is_secret_name(name) and not is_doubtful:
            yield found.end()
    for program, option in _PASSWORD_OPTIONS:
        end = 0
        while called := program.search(text, end):
            rest = _SIMPLE_COMMAND.match(text, called.end())
            end = rest.end() if rest else called.end()
            yield from (found.end() for found in option.finditer(text, called.end(), end))


def _keys_in_path(url: re.Match[str]) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a URL's path that looks like a key."""
    is_webhook = "hook" in url["host"].lower()
    for part in re.finditer("[^/]+", url["path"]):
        is_key = _GENERATED.search(part[0]) or (is_webhook and not _is_plain(part[0]))
        if is_key and not _REFERENCE.search(part[0]):
            yield url.start("path") + part.start(), url.start("path") + part.end()
        is_webhook = is_webhook or bool(_WEBHOOKS.search(part[0]))


def _listed_match(url: re.Match[str]) -> str:
    is_web = url["scheme"].lower() in ("http", "https")
    path = _listed_path(url["host"], url["path"]) if is_web else url["path"]
    credentials = f"{MASK}@" if url["credentials"] else ""
    query = f"?{MASK}" if url["query"] else ""
    return f"{url['scheme']}://{credentials}{url['host']}{path}{query}"


def _listed_path(host: str, path: str) -> str:
    """A path, masked from its first part that may be a key.

    Whatever follows `/hooks` and the like goes too, as a key may well be made of words.
    """
    shown, is_webhook = list[str](), "hook" in host.lower()
    for part in path.split("/"):
        is_hidden = is_webhook or not _is_plain(part) or "secret" in part.lower()
        if is_hidden and _REFERENCE.sub("", part):
            return "/".join([*shown, MASK])
        shown.append(part)
        is_webhook = is_webhook or bool(_WEBHOOKS.search(part))
    return path


def _is_plain(part: str) -> bool:
    pieces = re.split("[-_.]", _REFERENCE.sub("", part))
    return all(map(_PLAIN_PIECE.fullmatch, pieces))
