"""From a URL written for any PostgreSQL client to libpq's connection settings."""

from difflib import get_close_matches

from psycopg import pq
from psycopg.conninfo import make_conninfo

from onbeat.model.errors import ConfigError, shown
from onbeat.stores.urls import StoreUrl, read_address

_DEFAULTS = {
    "connect_timeout": "2",
    "fallback_application_name": "onbeat",
    # So that a listener, which never writes, notices a connection that has died.
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_OTHER_SPELLINGS = {
    "applicationname": "application_name",
    "connecttimeout": "connect_timeout",
    "currentschema": "schema",
    "database": "dbname",
    "search_path": "schema",
    "ssl": "sslmode",
}
_SSL_SWITCHES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
# Settings of other clients' pools and caches, which mean nothing here.
_IGNORED = {
    "connection_limit",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "preparethreshold",
    "statement_cache_size",
}


def conninfo(url: StoreUrl) -> str:
    settings = dict(_DEFAULTS)
    given = {"user": url.username, "password": url.password, "dbname": url.path[1:]}
    settings.update((name, value) for name, value in given.items() if value)
    hosts = []
    for spelling, value in url.options:
        name = _OTHER_SPELLINGS.get(spelling.lower(), spelling.lower())
        if name == "host":
            hosts += [read_address(h) if h.count(":") == 1 else (h, None) for h in value.split(",")]
        elif name not in _IGNORED:
            settings[name] = value
    if len(url.addresses) == 1 and "port" not in settings:
        # As in libpq, host= replaces the URL's host and leaves its port.
        hosts = [(host, port or url.addresses[0][1]) for host, port in hosts]
    _add_addresses(settings, hosts or list(url.addresses))
    if schema := settings.pop("schema", None):
        escaped = schema.replace("\\", "\\\\").replace(" ", "\\ ")
        settings["options"] = f"{settings.get('options', '')} -csearch_path={escaped}".strip()
    if "sslmode" in settings:
        settings["sslmode"] = _ssl_mode(settings["sslmode"])
    _refuse_unknown(url, settings)
    return make_conninfo("", **settings)


def seconds_to_connect(url: StoreUrl) -> int:
    """How long libpq would try, with the URL's `connect_timeout` or else ours, over all hosts."""
    given = dict(url.options).get("connect_timeout", "")
    each = (given.isdecimal() and int(given)) or int(_DEFAULTS["connect_timeout"])
    return each * host_count(url)


def host_count(url: StoreUrl) -> int:
    hosts = sum(value.count(",") + 1 for name, value in url.options if name == "host")
    return max(hosts, len(url.addresses), 1)


def _add_addresses(settings: dict[str, str], addresses: list[tuple[str, int | None]]) -> None:
    if any(host for host, _ in addresses):
        settings["host"] = ",".join(host for host, _ in addresses)
    if any(port for _, port in addresses):
        settings["port"] = ",".join(str(port or "") for _, port in addresses)
    if len(addresses) > 1:
        settings.setdefault("target_session_attrs", "read-write")


def _ssl_mode(value: str) -> str:
    mode = _SSL_SWITCHES.get(value.lower(), value.lower())
    if mode not in _SSL_MODES:
        raise ConfigError(f"sslmode={shown(value)} is unknown; use {', '.join(_SSL_MODES)}")
    return mode


def _refuse_unknown(url: StoreUrl, settings: dict[str, str]) -> None:
    known = [option.keyword.decode() for option in pq.Conninfo.get_defaults()]
    for name in settings.keys() - known:
        near = get_close_matches(name, known, n=1)
        remedy = f"did you mean {near[0]}?" if near else "remove it"
        raise ConfigError(f"{url} has the option {shown(name)}, which PostgreSQL lacks; {remedy}")
    if not settings["connect_timeout"].isdecimal():
        raise ConfigError(
            f"connect_timeout={shown(settings['connect_timeout'])} is not a number; give seconds"
        )
