"""From an entry of `DATABASES` to a store's URL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from onbeat.model.errors import ConfigError

_REMEDY = 'give onbeat a store of its own, as in ONBEAT = {"STORE": "postgresql://db/shop"}'
# These configure Django or its driver, and not the way to the server.
_NOT_FOR_THE_SERVER = {
    *("isolation_level", "pool", "server_side_binding", "cursor_factory", "prepare_threshold"),
    *("context", "sql_mode", "conv", "client_flag", "local_infile", "multi_statements"),
    *("compress", "auth_plugin", "use_pure", "raise_on_warnings", "read_default_group"),
}
_MYSQL_FILE_OPTIONS = (
    *("user", "password", "database", "host", "port", "socket"),
    *("ssl-mode", "ssl-ca", "ssl-capath", "ssl-cert", "ssl-key"),
)


def store_url(vendor: str, database: Mapping[str, Any]) -> str:
    if vendor == "sqlite":
        return _sqlite_url(str(database["NAME"]))
    if vendor == "postgresql":
        return _server_url(vendor, _postgres_settings(database))
    if vendor == "mysql":
        return _server_url(vendor, _mysql_settings(database))
    raise ConfigError(f"onbeat cannot keep its data in {database['ENGINE']}; {_REMEDY}")


def _sqlite_url(name: str) -> str:
    # Django's tests use such a one, which no second connection could write beside the first.
    if name == ":memory:" or "mode=memory" in name:
        return "memory://"
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return f"sqlite:///{quote(str(Path(name).absolute()))}"


def _postgres_settings(database: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(database["OPTIONS"])
    if role := options.pop("assume_role", None):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -crole={escaped}".strip()
    return options | _basics(database)


def _mysql_settings(database: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(database["OPTIONS"])
    if isinstance(options.get("ssl"), Mapping):
        tls = {f"ssl_{name}": value for name, value in options.pop("ssl").items()}
        options |= {"ssl": "true"} | tls
    path, group = options.pop("read_default_file", None), options.get("read_default_group")
    in_file = _option_file(path, group or "client") if path else {}
    return in_file | _basics(database) | options


def _option_file(path: str, group: str) -> dict[str, str]:
    try:
        from pymysql.optionfile import Parser
    except ImportError:
        return {}  # Opening the store then names the missing driver.
    file = Parser(interpolation=None, strict=False)
    file.read(Path(path).expanduser(), encoding="utf-8-sig")
    present = [name for name in _MYSQL_FILE_OPTIONS if file.has_option(group, name)]
    return {name: file.get(group, name) for name in present}


def _basics(database: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.lower(): database[name] for name in ("USER", "PASSWORD", "HOST", "PORT")}
    return {
        name: value for name, value in (given | {"database": database["NAME"]}).items() if value
    }


def _server_url(scheme: str, settings: dict[str, Any]) -> str:
    def part(name: str) -> str:
        return quote(str(settings.pop(name, "")), safe="")

    address = ""
    # A socket's path, or a list of hosts, travels as an option.
    if "host" in settings and not {"/", ","} & set(host := str(settings["host"])):
        del settings["host"]
        address = f"[{host}]" if ":" in host else quote(host)
        address += f":{part('port')}" if "port" in settings else ""
    base = f"{scheme}://{part('user')}:{part('password')}@{address}/{part('database')}"
    options = {
        name: value
        for name, value in settings.items()
        if name not in _NOT_FOR_THE_SERVER and value is not None
    }
    return f"{base}?{urlencode(options, quote_via=quote)}"
