"""What onbeat reads from Django's settings: its options in `ONBEAT`, and a URL from `DATABASES`."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.module_loading import import_string

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError, short_repr
from onbeat.stores import renew_for_each_connection

APP_NAME = "onbeat.integrations.django"
# Tells child processes the `sys.path` that `manage.py` had.
PATH_VARIABLE = "ONBEAT_DJANGO_PATH"

# Each run in progress may hold a connection, and PostgreSQL allows 100 by default.
_ASYNC_WORKERS = 16
_OPTIONS_WITH_URLS = ("store", "test_store", "locks", "alerts")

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
# Of a third party's OPTIONS, only these are known to be for the server.
_FOR_THE_SERVER = ("assume_role", "options", "service", "connect_timeout", "read_default_file")
_NO_ADDRESS = dict.fromkeys(("NAME", "USER", "PASSWORD", "HOST", "PORT"), "")


class _Intercepted(BaseException):
    """Carries the driver's arguments past a backend's own handling of errors."""


class _Secret(str):
    """Text that Django's error reports do not show. They hide only keys such as PASSWORD."""

    def __repr__(self) -> str:
        return "'***'"


def read_options() -> tuple[str | None, dict[str, Any]]:
    """Return the alias of the store's database, or None for a `STORE`, and the other options."""
    if not any(entry.startswith(APP_NAME) for entry in settings.INSTALLED_APPS):
        raise ConfigError(f'add "{APP_NAME}" to INSTALLED_APPS, or no jobs.py will be found')
    given = getattr(settings, "ONBEAT", {})
    options = _checked_options(given)
    if isinstance(given, dict):
        # In the setting itself, since a URL may hold a password.
        given |= {
            key: _hidden(value) for key, value in given.items() if key.lower() in _OPTIONS_WITH_URLS
        }
    # It waits for `carried_variables`, since its modules may import models, or `app` itself.
    options.pop("carry", None)
    options.setdefault("async_workers", _ASYNC_WORKERS)
    # Django's own default is Chicago, which nobody has chosen.
    if settings.is_overridden("TIME_ZONE") and settings.TIME_ZONE:
        options.setdefault("timezone", settings.TIME_ZONE)
    alias = options.pop("database", None)
    if options.get("store") is not None:
        if alias is not None:
            raise ConfigError("ONBEAT has both DATABASE and STORE; remove one")
        return None, options
    if (alias := alias or DEFAULT_DB_ALIAS) not in settings.DATABASES:
        raise ConfigError(
            f"DATABASES has no {short_repr(alias)}; add it, or set ONBEAT's DATABASE to another "
            "alias or its STORE to a URL"
        )
    return alias, options


def carried_variables() -> list[Any]:
    """What `ONBEAT["CARRY"]` lists, with each dotted path imported."""
    given = _checked_options(getattr(settings, "ONBEAT", {})).get("carry") or ()
    entries = given if isinstance(given, list | tuple | set) else [given]
    try:
        return [import_string(each) if isinstance(each, str) else each for each in entries]
    except ImportError as error:
        raise ConfigError(
            f"ONBEAT's CARRY cannot be imported: {error}; "
            'give the dotted paths of ContextVars, as in ["shop.context.request_id"]'
        ) from error


def project_name() -> str | None:
    """The top-level package of the project's URLs, which all its settings modules tend to share."""
    module = getattr(settings, "ROOT_URLCONF", None) or getattr(settings, "SETTINGS_MODULE", None)
    return module.partition(".")[0] if isinstance(module, str) else None


def _hidden(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_hidden(each) for each in value]
    return _Secret(value) if isinstance(value, str) else value


def _checked_options(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConfigError(
            f'ONBEAT is a {type(given).__name__}; write it like ONBEAT = {{"WORKERS": 8}}'
        )
    known = ["database", "test_store", *inspect.signature(Scheduler).parameters]
    options = {}
    for key, value in given.items():
        if (name := str(key).lower()) not in known:
            near = get_close_matches(name, known, n=1)
            remedy = f"did you mean {near[0].upper()}?" if near else "remove it"
            raise ConfigError(f"ONBEAT has the unknown key {short_repr(key)}; {remedy}")
        if name in options:
            raise ConfigError(f"ONBEAT has {name.upper()} in two spellings; remove one")
        options[name] = value
    return options


def url_of_backend(connection: BaseDatabaseWrapper, database: Mapping[str, Any]) -> str:
    """The store's URL for one of Django's databases.

    A backend with its own way of connecting, as for RDS IAM, is asked anew for each connection.
    """
    backend, vendor = type(connection), connection.vendor
    connects_its_own_way = any(
        not _comes_with_django(each)
        and {"get_connection_params", "get_new_connection"} & set(vars(each))
        for each in backend.__mro__
    )
    if not connects_its_own_way or vendor not in ("postgresql", "mysql"):
        return store_url(vendor, database)
    known = {
        name: value
        for name, value in database["OPTIONS"].items()
        if name in _FOR_THE_SERVER or name.startswith("ssl")
    }
    url = store_url(vendor, {**database, "OPTIONS": known})
    renew_for_each_connection(url, partial(_renewed_url, backend, connection.alias, database))
    return url


def _renewed_url(backend: Any, alias: str, database: Mapping[str, Any]) -> str:
    """Get a fresh URL, by letting the backend connect until Django would call the driver.

    The backend's own connection would not do, since its driver need not be onbeat's.
    """
    django_backend: Any = next(filter(_comes_with_django, backend.__mro__))
    is_intercepting = True

    class Intercepting(django_backend):  # type: ignore[misc]
        def get_new_connection(self, parameters: dict[str, Any]) -> Any:
            if is_intercepting:
                raise _Intercepted(parameters)
            # A backend with a pool may have kept this object, to make its later connections.
            return super().get_new_connection(parameters)

    # A copy, because backends take their own options out of it.
    values = {**database, "OPTIONS": dict(database["OPTIONS"])}
    wrapper = type(backend.__name__, (backend, Intercepting), {})(values, alias)
    parameters = wrapper.get_connection_params()
    try:
        wrapper.get_new_connection(parameters).close()
    except _Intercepted as intercepted:
        (parameters,) = intercepted.args
    finally:
        is_intercepting = False
    return store_url(wrapper.vendor, _NO_ADDRESS | {"OPTIONS": parameters})


def _comes_with_django(backend: type) -> bool:
    return backend.__module__.startswith("django.")


def store_url(vendor: str, database: Mapping[str, Any]) -> str:
    """The store's URL for an entry of `DATABASES`, from that entry alone."""
    if vendor == "sqlite":
        return _sqlite_url(str(database["NAME"]))
    if vendor == "postgresql":
        return _server_url(vendor, _postgres_settings(database))
    if vendor == "mysql":
        return _server_url(vendor, _mysql_settings(database))
    raise ConfigError(f"onbeat cannot keep its data in {database['ENGINE']}; {_REMEDY}")


def _sqlite_url(name: str) -> str:
    # Django's tests use a database in memory, which no second connection could write to.
    if name == ":memory:" or "mode=memory" in name:
        return "memory://"
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return f"sqlite:///{quote(str(Path(name).absolute()))}"


def _postgres_settings(database: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(database["OPTIONS"])
    if role := options.pop("assume_role", None):
        options["role"] = role
    return options | _address_and_login(database)


def _mysql_settings(database: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(database["OPTIONS"])
    if isinstance(options.get("ssl"), Mapping):
        tls = {f"ssl_{name}": value for name, value in options.pop("ssl").items()}
        options |= {"ssl": "true"} | tls
    path, group = options.pop("read_default_file", None), options.get("read_default_group")
    in_file = _option_file(path, group or "client") if path else {}
    return in_file | _address_and_login(database) | options


def _option_file(path: str, group: str) -> dict[str, str]:
    """The connection's options from a MySQL option file, such as my.cnf."""
    try:
        from pymysql.optionfile import Parser
    except ImportError:
        return {}  # Opening the store then names the missing driver.
    file = Parser(interpolation=None, strict=False)
    file.read(Path(path).expanduser(), encoding="utf-8-sig")
    present = [name for name in _MYSQL_FILE_OPTIONS if file.has_option(group, name)]
    return {name: file.get(group, name) for name in present}


def _address_and_login(database: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.lower(): database[name] for name in ("USER", "PASSWORD", "HOST", "PORT")}
    return {
        name: value for name, value in (given | {"database": database["NAME"]}).items() if value
    }


def _server_url(scheme: str, values: dict[str, Any]) -> str:
    def take(name: str) -> str:
        return quote(str(values.pop(name, "")), safe="")

    address = ""
    # A socket's path, or a list of hosts, travels as an option.
    host = str(values.get("host", ""))
    if "host" in values and "/" not in host and "," not in host:
        del values["host"]
        address = f"[{host}]" if ":" in host else quote(host)
        address += f":{take('port')}" if "port" in values else ""
    base = f"{scheme}://{take('user')}:{take('password')}@{address}/{take('database')}"
    options = {
        name: value
        for name, value in values.items()
        if name not in _NOT_FOR_THE_SERVER and value is not None
    }
    return f"{base}?{urlencode(options, quote_via=quote)}"
