"""Each kind of store to text and back, without onbeat's own code."""

import json
import re
import secrets
import sqlite3
import subprocess
from base64 import b64decode, b64encode
from contextlib import closing

from scripts import system_packages
from tests.support.servers import HOST


class Sqlite:
    file = "sqlite.sql"

    def __init__(self, folder):
        self._path = folder / "onbeat.db"
        self.url = f"sqlite:///{self._path}"

    def dump(self):
        with closing(sqlite3.connect(self._path)) as connection:
            return "".join(f"{statement}\n" for statement in connection.iterdump())

    def load(self, text):
        with closing(sqlite3.connect(self._path)) as connection:
            connection.executescript(text)


class Postgres:
    file = "postgresql.sql"

    def __init__(self, server):
        self._server, self.url = server, server.create_database()

    def dump(self):
        program = system_packages.locate("postgresql") / "pg_dump"
        text = subprocess.check_output([program, "--inserts", "--no-owner", self.url], text=True)
        # Comments, and commands that only psql knows.
        return re.sub(r"(?m)^(--.*|\\(un)?restrict .*)\n\n*", "", text)

    def load(self, text):
        with self._server.connect(self.url) as connection:
            connection.execute(text)


class Mysql:
    file = "mysql.sql"

    def __init__(self, server):
        self._server, self.url = server, server.create_database()

    def dump(self):
        server = self._server
        command = [
            *(system_packages.locate_mariadb_tool("mariadb-dump"), "--no-defaults"),
            *(f"--host={HOST}", f"--port={server.port}", "--default-character-set=utf8mb4"),
            *(f"--user={server.user}", f"--password={server.password}"),
            *("--skip-comments", "--skip-extended-insert", "--skip-add-locks"),
            self.url.rpartition("/")[2],
        ]
        # The first line may be a command that only the client knows.
        return re.sub(r"\A/\*M?!999999.*\n", "", subprocess.check_output(command, text=True))

    def load(self, text):
        with self._server.connect(self.url) as connection, connection.cursor() as cursor:
            for statement in text.strip().split(";\n"):
                cursor.execute(statement)


class Redis:
    """A command on each line. The server must be one that nothing else uses."""

    file = "redis.jsonl"

    def __init__(self, server):
        self._server, self.url = server, server.url

    def dump(self):
        with self._server.client() as client:
            return _lines(
                [_text(word) for word in command]
                for key in sorted(client.keys())
                for command in self._commands(client, key)
            )

    def load(self, text):
        with self._server.client() as client:
            for command in map(json.loads, text.splitlines()):
                client.execute_command(*(_bytes(word) for word in command))

    @staticmethod
    def _commands(client, key):
        match client.type(key):
            case b"string":
                yield "SET", key, client.get(key)
            case b"hash":
                yield from (("HSET", key, *pair) for pair in sorted(client.hgetall(key).items()))
            case b"set":
                yield "SADD", key, *sorted(client.smembers(key))
            case b"zset":
                scored = client.zrange(key, 0, -1, withscores=True)
                yield from (("ZADD", key, score, member) for member, score in scored)
            case other:
                raise NotImplementedError(f"{key!r} is a {other!r}")
        if (left := client.pttl(key)) > 0:
            yield "PEXPIRE", key, left


class Zookeeper:
    """A znode on each line, parents first."""

    file = "zookeeper.jsonl"

    def __init__(self, server):
        self._server, self._root = server, f"/{secrets.token_hex(6)}"
        self.url = server.url + self._root

    def dump(self):
        with self._server.client() as client:
            return _lines(self._below(client, ""))

    def load(self, text):
        with self._server.client() as client:
            client.create(self._root)
            for path, data in map(json.loads, text.splitlines()):
                client.create(self._root + path, b64decode(data))

    def _below(self, client, parent):
        for name in sorted(client.get_children(self._root + parent)):
            data, stat = client.get(self._root + (path := f"{parent}/{name}"))
            if not stat.ephemeralOwner:
                yield path, b64encode(data or b"").decode()
                yield from self._below(client, path)


def _lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def _text(word):
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else str(word)


def _bytes(word):
    return word.encode(errors="surrogateescape")
