"""Store URLs as people paste them; and no password is ever shown."""

import logging
import secrets
import socket
import sys
import traceback
from contextlib import closing
from itertools import permutations
from pathlib import Path
from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, create_engine

from onbeat import Admin, ConfigError, Locks, Scheduler, StoreError
from onbeat.stores import open_store, url_of
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.redis.settings import read_settings
from onbeat.stores.sql.postgres.settings import conninfo
from onbeat.stores.urls import parse_url
from tests.support.servers import HOST, PostgresServer, RedisServer

SECRET = "hunter2"
# Each password, and how it is written in a URL.
PASSWORDS = [
    ("p@ss:w/rd?#&% é+", quote("p@ss:w/rd?#&% é+", safe="")),
    *(
        (raw, raw)
        for raw in ("p@ss@word", "p:a#s&s=w+o,r;d", "100%sure", "it's a \\ pass", "pä[ß]")
    ),
]


class PostgresWithSocket(PostgresServer):
    def _initialise(self):
        super()._initialise()
        with (self.folder / "pg_hba.conf").open("a") as rules:
            rules.write("local all all scram-sha-256\n")

    def _command(self):
        return [*super()._command(), f"--unix_socket_directories={self.folder}"]


@pytest.fixture(scope="module")
def socket_postgres():
    with PostgresWithSocket() as server:
        yield server


@pytest.fixture(scope="module")
def tls_postgres():
    with PostgresServer(tls=True) as server:
        yield server


@pytest.fixture(scope="module")
def tls_redis():
    with RedisServer(tls=True) as server:
        yield server


@pytest.fixture
def closed_port():
    with socket.socket() as reservation:
        reservation.bind((HOST, 0))
        yield reservation.getsockname()[1]


def fill(template, server, **more):
    user, password = getattr(server, "user", ""), server.password
    return template.format(
        user=user,
        password=password,
        login=f"{user}:{password}",
        host=HOST,
        port=server.port,
        address=f"{HOST}:{server.port}",
        certificate=server.certificate,
        **more,
    )


def assert_connects(url, namespace="default"):
    with Admin(url, namespace=namespace) as admin:
        admin.migrate()
        assert admin.nodes() == []


def failure_of(url):
    with Admin(url) as admin, pytest.raises(StoreError) as caught:
        admin.nodes()
    return caught.value


def everything_shown_by(error):
    """Error trackers also walk the causes that a traceback leaves out."""
    texts = []
    while error:
        texts += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


class TestPostgres:
    @pytest.mark.parametrize(
        "template",
        [
            "postgres://{login}@{address}/onbeat",
            "POSTGRESQL://{login}@{address}/onbeat",
            "postgresql+psycopg://{login}@{address}/onbeat",
            "postgresql+psycopg2://{login}@{address}/onbeat",
            "postgresql+asyncpg://{login}@{address}/onbeat?prepared_statement_cache_size=0",
            "jdbc:postgresql://{address}/onbeat?user={user}&password={password}&ssl=false",
            '"postgresql://{login}@{address}/onbeat"',
            " 'postgresql://{login}@{address}/onbeat'\r\n",
            "postgresql://{login}@{address}/onbeat?sslmode=disable&connect_timeout=10",
            "postgresql://{login}@{address}/onbeat?pgbouncer=true&connection_limit=1",
            "postgresql://{login}@/onbeat?host={host}&port={port}",
            "postgresql://{login}@{host}:{closed},{address}/onbeat",
            "postgresql+psycopg://{login}@/onbeat?host={host}:{closed}&host={address}",
        ],
    )
    def test_spellings(self, template, postgres, closed_port, namespace):
        assert_connects(fill(template, postgres, closed=closed_port), namespace)

    @pytest.mark.parametrize(("password", "written"), PASSWORDS)
    def test_special_characters_in_a_password(self, password, written, postgres, namespace):
        user, literal = f"me@{namespace}", password.replace("'", "''")
        with postgres.connect() as connection:
            connection.execute(f"""CREATE ROLE "{user}" LOGIN SUPERUSER PASSWORD '{literal}'""")
        assert_connects(f"postgresql://{user}:{written}@{HOST}:{postgres.port}/onbeat", namespace)

    @pytest.mark.parametrize(
        "option",
        ["schema=jobs", "currentSchema=jobs", "options=-csearch_path%3Djobs", "search_path=jobs"],
    )
    def test_the_tables_go_into_the_named_schema(self, option, postgres):
        url = postgres.create_database()
        with postgres.connect(url) as connection:
            connection.execute("CREATE SCHEMA jobs")
            assert_connects(f"{url}?{option}")
            found = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'onbeat%'"
            assert connection.execute(found).fetchall() == [("jobs",)]

    def test_a_port_still_counts_when_an_option_names_the_host(self):
        settings = conninfo_to_dict(conninfo(parse_url("postgresql://db:6543/shop?host=/run/db")))
        assert (settings["host"], settings["port"]) == ("/run/db", "6543")

    def test_an_engines_url_is_read_back_as_it_was_built(self):
        password, options = PASSWORDS[0][0], {"options": "-c timezone=Etc/GMT+1"}
        built = URL.create("postgresql+psycopg", "me", password, "db", 6543, "shop", options)
        url = url_of(create_engine(built))
        assert (url.password, dict(url.options)) == (password, options)

    def test_an_ipv6_address(self):
        url = parse_url("postgresql://[::1]:6543/shop")
        settings = conninfo_to_dict(conninfo(url))
        assert (settings["host"], settings["port"]) == ("::1", "6543")
        assert repr(url) == "postgresql://[::1]:6543/shop"

    @pytest.mark.server
    @pytest.mark.parametrize(
        "template",
        [
            "postgresql://{login}@/onbeat?host={folder}&port={port}",
            "postgresql://{login}@:{port}/onbeat?host={folder}",
            "postgresql://{login}@{encoded}:{port}/onbeat",
        ],
    )
    def test_a_unix_socket(self, template, socket_postgres):
        folder = str(socket_postgres.folder)
        url = fill(template, socket_postgres, folder=folder, encoded=quote(folder, safe=""))
        with Admin(url) as admin, socket_postgres.connect() as connection:
            admin.migrate()
            ours = "SELECT client_addr FROM pg_stat_activity WHERE application_name = 'onbeat'"
            assert set(connection.execute(ours)) == {(None,)}

    @pytest.mark.server
    @pytest.mark.parametrize(
        "options",
        ["ssl=true", "sslmode=require", "sslmode=verify-full&sslrootcert={certificate}"],
    )
    def test_tls(self, options, tls_postgres):
        assert_connects(fill("postgresql://{login}@{address}/onbeat?" + options, tls_postgres))

    @pytest.mark.server
    def test_a_certificate_that_is_not_trusted_is_refused(self, tls_postgres, tls_redis):
        template = "postgresql://{login}@{address}/onbeat?sslmode=verify-full&sslrootcert={other}"
        error = failure_of(fill(template, tls_postgres, other=tls_redis.certificate))
        assert "certificate verify failed" in str(error)

    @pytest.mark.parametrize(
        ("prefix", "options", "mode"),
        [
            ("", "sslmode=verify-full&ssl=true", "verify-full"),
            ("", "sslmode=verify-ca&sslmode=prefer", "verify-ca"),
            ("", "sslmode=require&ssl=false", "require"),
            ("", "sslmode=disable&ssl=true", "require"),
            ("", "ssl=false", "disable"),
            ("jdbc:", "ssl=true", "verify-full"),
            ("jdbc:", "ssl", "verify-full"),
            ("jdbc:", "ssl=true&sslmode=require", "verify-full"),
            ("jdbc:", "sslmode=require", "require"),
        ],
    )
    def test_the_strongest_tls_option_wins(self, prefix, options, mode):
        for ordered in permutations(options.split("&")):
            url = parse_url(f"{prefix}postgresql://db/shop?{'&'.join(ordered)}")
            assert conninfo_to_dict(conninfo(url))["sslmode"] == mode

    def test_a_switch_keeps_the_environments_checks(self, monkeypatch):
        monkeypatch.setenv("PGSSLMODE", "verify-full")
        assert "sslmode=verify-full" in conninfo(parse_url("postgresql://db/shop?ssl=true"))

    @pytest.mark.server
    @pytest.mark.parametrize(
        "template",
        [
            "postgresql://{login}@{address}/onbeat?sslmode=verify-full&ssl=true",
            "jdbc:postgresql://{login}@{address}/onbeat?ssl=true",
        ],
    )
    def test_a_switch_does_not_turn_the_checks_off(self, template, tls_postgres):
        url = fill(template, tls_postgres)
        assert "root certificate" in str(failure_of(url))
        assert_connects(f"{url}&sslrootcert={tls_postgres.certificate}")

    @pytest.mark.parametrize("option", ["ssl=true", "sslmode=require"])
    def test_tls_that_was_asked_for_is_never_dropped(self, option, postgres):
        assert "does not support SSL" in str(failure_of(f"{postgres.url}?{option}"))


class TestRedis:
    @pytest.mark.parametrize(
        ("template", "database"),
        [
            ("redis://{login}@{address}", 0),
            ("redis://{login}@{address}/", 0),
            ("redis://default:{password}@{address}/3", 3),
            ("valkey://{login}@{address}/1", 1),
            (' "redis://{login}@{address}/2"\n', 2),
            ("redis://{address}?db=4&password={password}", 4),
            ("redis://{login}@{address}/0?ssl=false&client_name=shop", 0),
            ("redis://{login}@{address}/0?decode_responses=False&protocol=3&socket_timeout=5", 0),
        ],
    )
    def test_spellings(self, template, database, redis_server, namespace):
        assert_connects(fill(template, redis_server), namespace)
        with redis_server.client(single_connection_client=True) as client:
            client.select(database)
            assert client.keys(f"*{namespace}*")

    @pytest.mark.parametrize(("password", "written"), PASSWORDS)
    def test_special_characters_in_a_password(self, password, written, redis_server, namespace):
        with redis_server.client() as client:
            client.execute_command("ACL SETUSER", namespace, "on", f">{password}", "~*", "+@all")
        assert_connects(f"redis://{namespace}:{written}@{HOST}:{redis_server.port}", namespace)

    @pytest.mark.server
    @pytest.mark.parametrize(
        "template",
        [
            "rediss://{login}@{address}/0?ssl_ca_certs={certificate}",
            "rediss://{login}@{address}/0?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={certificate}",
            "redis://{login}@{address}/0?ssl=true&ssl_ca_certs={certificate}",
            "rediss://{login}@{address}/0?ssl_cert_reqs=none",
            "rediss://{login}@{address}/0?ssl_cert_reqs=CERT_NONE",
        ],
    )
    def test_tls(self, template, tls_redis):
        assert_connects(fill(template, tls_redis))

    @pytest.mark.server
    @pytest.mark.parametrize(
        "options",
        [
            "",
            "?ssl=false",
            "?ssl_check_hostname=false",
            "?ssl_cert_reqs=optional",
            "?ssl_cert_reqs=required&ssl_cert_reqs=none",
            "?ssl_cert_reqs=none&ssl_check_hostname=true",
            "?ssl_cert_reqs=none&ssl_ca_path=/",
        ],
    )
    def test_a_certificate_that_is_not_trusted_is_refused(self, options, tls_redis):
        error = failure_of(fill("rediss://{login}@{address}/0" + options, tls_redis))
        assert "certificate verify failed" in str(error)

    def test_the_hosts_name_is_checked_if_any_option_says_so(self):
        url = parse_url("rediss://cache?ssl_check_hostname=true&ssl_check_hostname=false")
        assert read_settings(url).for_data["ssl_check_hostname"] is True

    @pytest.mark.parametrize(
        ("template", "database"),
        [
            ("redis+unix://{login}@{socket}", 0),
            ("valkey+unix://{socket}?password={password}&db=1", 1),
            ("unix://default:{password}@{socket}?db=2", 2),
            ("redis+socket://{login}@{socket}?virtual_host=3", 3),
        ],
    )
    def test_a_unix_socket(self, template, database, redis_server, namespace):
        url = fill(template, redis_server, socket=redis_server.socket)
        assert str(parse_url(url)).endswith(f"+unix://{redis_server.socket}")
        assert_connects(url, namespace)
        with Locks(url) as locks, redis_server.client(single_connection_client=True) as client:
            client.select(database)
            with locks.lock(namespace, at_most="1m"):
                assert client.exists(f"job-lock:default:{namespace}")


class TestSqlite:
    @pytest.mark.parametrize(
        ("template", "name"),
        [
            ("sqlite:///jobs.db", "jobs.db"),
            ("sqlite:///./jobs.db", "jobs.db"),
            ("sqlite+aiosqlite:///jobs.db", "jobs.db"),
            ("sqlite:///{folder}/jobs.db", "jobs.db"),
            ("sqlite:///~/jobs.db", "jobs.db"),
            ("sqlite:///my jobs.db", "my jobs.db"),
            ("'sqlite:///{folder}/my%20jobs.db'\n", "my jobs.db"),
            ("sqlite:///me@work#1.db?check_same_thread=false", "me@work#1.db"),
        ],
    )
    def test_spellings(self, template, name, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert_connects(template.format(folder=tmp_path))
        assert [file.name for file in tmp_path.iterdir()] == [name]

    def test_a_relative_path_does_not_follow_the_working_directory(self, tmp_path, monkeypatch):
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path)
        with Admin("sqlite:///jobs.db") as admin:
            monkeypatch.chdir("elsewhere")
            admin.migrate()
        assert list(tmp_path.rglob("*.db")) == [tmp_path / "jobs.db"]

    def test_nor_do_the_locks_that_are_opened_later(self, tmp_path, monkeypatch):
        (folder := tmp_path / "100%25 odd?").mkdir()
        monkeypatch.chdir(folder)
        app = Scheduler("sqlite:///jobs.db")
        monkeypatch.chdir(tmp_path)
        with app.locks, app.lock("report"):
            assert list(tmp_path.rglob("*.db")) == [folder / "jobs.db"]

    def test_a_missing_folder_is_named(self, tmp_path):
        error = failure_of(f"sqlite:///{tmp_path}/absent/jobs.db")
        assert f"there is no folder {tmp_path}/absent; create it" in str(error)

    def test_a_path_may_have_any_characters(self, tmp_path):
        (folder := tmp_path / "100%25 odd?").mkdir()
        assert_connects(f"sqlite:///{quote(str(folder))}/jobs.db")
        assert (folder / "jobs.db").exists()


class TestBadUrls:
    @pytest.mark.parametrize(
        ("url", "remedy"),
        [
            ("", "write it like postgresql://"),
            ("jobs.db", "sqlite:///jobs.db"),
            (f"host=db user=me password={SECRET}", "write it like postgresql://"),
            (f"postgresql:/me:{SECRET}@db/shop", "write it like postgresql://"),
            (f"postgress://me:{SECRET}@db/shop", "use postgres://"),
            (f"oracle://me:{SECRET}@db/shop", "use mariadb://, memory://, mysql://, postgres://"),
            (f"postgresql://me:{SECRET}@db:port/shop", "write host:port"),
            (f"postgresql://me:{SECRET}@db:65536/shop", "a port up to 65535"),
            (f"postgresql://me:{SECRET}/shop", "write host:port"),
            (f"postgresql://me:12/{SECRET}@db/shop", "write / as %2F"),
            (f"postgresql://me:{SECRET}?x@db/shop", "? as %3F"),
            (f"postgresql://me:12?{SECRET}=x@db/shop", "? as %3F"),
            (f"redis://:x@{SECRET}?y=z@cache", "? as %3F"),
            (f"postgresql://db/shop&password={SECRET}", "start the options with ?"),
            (f"jdbc:postgresql://db/shop;user=me;password={SECRET}", "join them with &"),
            (f"postgresql://db/shop?sslmode=require?password={SECRET}", "join them with &"),
            (f"postgresql://me:{SECRET}%00@db/shop", "remove it"),
            (f"redis://:{SECRET}\udcff@cache", "remove it"),
            (f"postgresql://me:{SECRET}@db/shop?sslmod=require", "did you mean sslmode?"),
            (f"postgresql://me:{SECRET}@db/shop?sslmode=on", "use disable, allow"),
            (f"postgresql://me:{SECRET}@db/shop?connect_timeout=5s", "give seconds"),
            (f"postgresql://me:{SECRET}@db/shop?schema=a';b", "leave out '"),
            (f"postgresql://db/shop?pasword={SECRET}", "did you mean password?"),
            (f"redis://:{SECRET}@cache/shop", "such as /0"),
            (f"redis://:{SECRET}@cache?colour=red", "there are accept_loss, client_name, db"),
            (f"redis://:{SECRET}@cache?accept_loss=maybe", "use true or false"),
            (f"rediss://cache?ssl_password={SECRET}&ssl_password=x", "keep one"),
            (f"redis://:{SECRET}@/run/redis.sock", "write redis+unix:///run/redis.sock"),
            (f"unix://:{SECRET}@run/redis.sock", "like redis+unix:///run/redis.sock"),
            (f"rediss+unix://:{SECRET}@/run/redis.sock", "use a host"),
            (f"redis://:{SECRET}@cache?ssl=maybe", "use true or false"),
            (f"redis://:{SECRET}@cache?ssl_ca_certs=ca.pem", "write rediss://"),
            (f"rediss://:{SECRET}@cache?ssl_cert_reqs=sometimes", "use required or none"),
            (f"redis://:{SECRET}@a,b", "write redis+sentinel:// or redis+cluster://"),
            (f"redis+ring://:{SECRET}@a", "write redis+sentinel:// or redis+cluster://"),
            (f"redis://:{SECRET}@cache?wait_replicas=-1", "give one, such as 1"),
            (f"redis://cache?sentinel_password={SECRET}", "there are accept_loss, client_name, db"),
            (f"redis+sentinel://a,b?sentinel_password={SECRET}", "end it like /mymaster/0"),
            (f"redis+sentinel://:{SECRET}@a,b/shop/jobs", "such as /0"),
            (f"redis+sentinel://:{SECRET}@a/shop?ssl_ca_certs=ca.pem", "write rediss+sentinel://"),
            (f"redis+cluster://:{SECRET}@a,b/1", "a cluster has only 0"),
            ("sqlite://onbeat.db", "sqlite:///relative.db"),
            ("sqlite://", "use memory://"),
            ("sqlite:///:memory:", "use memory://"),
            ("sqlite:///file:onbeat.db?uri=true", "write it like sqlite:///jobs.db"),
            (Path("onbeat.db"), "give a URL as text"),
        ],
        ids=ascii,
    )
    def test_the_error_has_a_remedy_and_no_password(self, url, remedy):
        with pytest.raises(ConfigError) as caught:
            Scheduler(url)
        assert remedy in str(caught.value)
        assert SECRET not in everything_shown_by(caught.value)

    @pytest.mark.parametrize(
        ("url", "driver", "package", "extra"),
        [
            ("postgres://db/shop", "psycopg", "onbeat.stores.sql.postgres", "postgres"),
            ("redis://cache", "redis", "onbeat.stores.redis", "redis"),
        ],
    )
    def test_a_missing_driver_names_its_install_command(
        self, url, driver, package, extra, monkeypatch
    ):
        for module in [name for name in sys.modules if name.startswith(package)]:
            monkeypatch.delitem(sys.modules, module)
        monkeypatch.setitem(sys.modules, driver, None)
        with pytest.raises(ConfigError) as caught:
            Scheduler(url)
        assert f"pip install 'onbeat[{extra}] @ git" in str(caught.value)


class TestOutsideStores:
    @pytest.fixture(autouse=True)
    def _install_a_store(self, tmp_path, monkeypatch):
        metadata = tmp_path / "acme_store-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: acme-store\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            "[onbeat.stores]\nacme = onbeat.stores.memory:open_store\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    @pytest.mark.slow
    def test_an_entry_point_serves_its_scheme(self, namespace):
        app = Scheduler(f"acme://{namespace}", node_name="here")
        with app:
            assert [node.name for node in app.admin.nodes()] == ["here"]

    def test_its_scheme_is_suggested(self):
        with pytest.raises(ConfigError, match="use acme://"):
            Scheduler("acmee://shop")


class TestPasswordsStayHidden:
    TEMPLATES = (
        "{scheme}://{user}:{secret}@{host}:{port}/{path}",
        "{scheme}://{user}@{host}:{port}/{path}?password={secret}",
    )

    @staticmethod
    def assert_hidden(url, caplog):
        caplog.set_level(logging.DEBUG)
        app = Scheduler(url)
        with app, closing(open_store(url, StoreOptions())) as store:
            with pytest.raises(StoreError) as caught:
                store.members()
            reprs = repr([app, app.admin, vars(app.admin), store, vars(store), parse_url(url)])
        assert "the store is away" in caplog.text
        for text in (everything_shown_by(caught.value), reprs, caplog.text):
            assert SECRET not in text
        return str(caught.value)

    @staticmethod
    def url(template, scheme, port):
        user, path = ("default", 0) if scheme.startswith("redis") else ("onbeat", "onbeat")
        secret = f"{SECRET}%40{secrets.token_hex(4)}"
        return template.format(
            scheme=scheme, user=user, secret=secret, host=HOST, port=port, path=path
        )

    @pytest.mark.parametrize("template", TEMPLATES)
    # ZooKeeper lets anyone connect.
    @pytest.mark.parametrize("server_url", ["postgresql", "mysql", "redis"], indirect=True)
    def test_when_it_is_wrong(self, template, server_url, caplog):
        server = parse_url(server_url)
        url = self.url(template, server.scheme, server.addresses[0][1])
        assert "password" in self.assert_hidden(url, caplog)

    @pytest.mark.parametrize("template", TEMPLATES)
    @pytest.mark.parametrize(
        "scheme", ["postgresql", "redis", "rediss", "redis+cluster", "redis+sentinel"]
    )
    def test_when_the_port_is_closed(self, template, scheme, closed_port, caplog):
        message = self.assert_hidden(self.url(template, scheme, closed_port), caplog)
        assert message.startswith(f"{scheme}://{HOST}:{closed_port}/")
        assert "refused" in message

    def test_when_a_driver_quotes_it(self):
        url = parse_url(f"postgresql://me:{SECRET}@db/shop?sslpassword=sesame")
        error = url.failure(f"bad 'password={SECRET} sslpassword=sesame'")
        assert str(error) == "postgresql://db/shop: bad 'password=*** sslpassword=***'"


def test_only_a_pair_of_quotes_is_taken_off():
    options = parse_url("mysql://db/shop?init_command=SET x='y'").options
    assert options == (("init_command", "SET x='y'"),)
