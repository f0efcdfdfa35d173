"""Declaring command and HTTP jobs, and the hiding of secrets."""

import sys

import msgspec
import pytest

from onbeat import ConfigError, Scheduler
from onbeat._core.actions import Action, Command, Http, escape_references
from onbeat._runner.redaction import MOST_KEPT, OutputBuffer, Secrets

URL = "https://shop.example/warm"


@pytest.mark.parametrize(
    ("kind", "first", "options", "message"),
    [
        ("command", " ", {}, "command must be"),
        ("command", [], {}, "command must be"),
        ("command", ["sleep", 1], {}, "each word of command must be text"),
        ("command", "hunter2\0", {}, "NUL"),
        ("command", ["true"], {"shell": "/bin/bash"}, "shell="),
        ("command", "true", {"env": {"PORT": 80}}, "env.PORT must be text"),
        ("command", "true", {"env": ["A=hunter2"]}, "env must map"),
        ("command", "true", {"env": {"A=hunter2": ""}}, "a name in env"),
        ("command", "true", {"stdin": b"hunter2"}, "stdin must be text"),
        ("command", "true", {"cwd": ""}, "cwd is empty"),
        ("command", "true", {"retrys": 1}, "did you mean retries"),
        ("command", "true", {"env": {"A": "${ONBEAT_STORE}"}}, "env.A refers to"),
        ("command", "echo ${ONBEAT_TOKEN}", {}, "command refers to"),
        ("command", "true", {"pipefail": "no"}, "pipefail="),
        ("http", "ftp://shop:hunter2@host", {}, "url is not valid"),
        ("http", "http://shop:hunter2", {}, "url is not valid"),
        ("http", URL + "?${ONBEAT_VIEWER_TOKEN}", {}, "url refers to"),
        ("http", URL, {"method": "GET /"}, "method="),
        ("http", URL, {"headers": {"A": "hunter2\r\n"}}, "headers.A has a line break"),
        ("http", URL, {"headers": {"A: hunter2": ""}}, "a name in headers"),
        ("http", URL, {"body": {"key": "hunter2"}}, "body must be text"),
        ("http", URL, {"accept": [200, 2000]}, "accept="),
        ("http", URL, {"accept": []}, "accept="),
        ("http", URL, {"deadline": "5"}, "deadline="),
        ("command", "sync # note", {"sharding_context": True}, "appends an argument"),
        ("command", "sync;\n", {"sharding_context": True}, "appends an argument"),
        ("http", URL, {"redirects": "yes"}, "redirects="),
    ],
)
def test_a_mistake_names_its_option_and_no_secret(kind, first, options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        getattr(Scheduler("memory://"), kind)("job", first, **options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("action", "summary"),
    [
        (Command.checked(["echo", "a b"], env={"A": "hunter2"}, stdin="hunter2"), "echo 'a b'"),
        (Command.checked("curl 'http://a:hunter2@b/?c=hunter2'"), "curl 'http://***@b/?***'"),
        (Http.checked("http://a:hunter2@b:${PORT}/c?hunter2"), "GET http://b:${PORT}/c"),
        (Http.checked("http://b?to=a@b&key=hunter2"), "GET http://b"),
        (Http.checked("${URL}", method="put", body="hunter2"), "PUT ${URL}"),
        (Http.checked("https://hooks.example/T0/B0/hunter2"), "GET https://hooks.example/***"),
        (Http.checked("http://b/api/webhooks/words"), "GET http://b/api/webhooks/***"),
        (Http.checked("${BASE}/ping/${KEY}"), "GET ${BASE}/ping/${KEY}"),
        (Http.checked("http://b/send/hunter2/now"), "GET http://b/send/***"),
        (Command.checked(["mysqldump", "-phunter2 3", "shop"]), "mysqldump '-p***"),
    ],
)
def test_an_action_is_data_and_describes_itself_without_secrets(action, summary):
    assert action.summary == summary
    assert "hunter2" not in repr(action)
    assert msgspec.json.decode(msgspec.json.encode(action), type=Action) == action


@pytest.mark.parametrize(
    "shown",
    [
        "mysqldump -u root -p{}",
        "docker exec db mariadb-dump -p{}",
        "mysqldump --quick \\\n  -u root 2>&1 -p{}",
        "curl -d 'a=1&b=2' -u shop:{}",
        "backup -p{}",
        "curl -fsS hooks.example.com/{}",
        "sshpass -p {}",
        "redis-cli -h cache -a {}",
        "curl -fsSu shop:{}",
        "curl -H X-Api-Key:{}",
        "curl https://hc.example/{}",
        "sync --api-key {}",
        "java -Ddb.password={}",
        "DB_PASS={}",
    ],
)
def test_a_secret_in_a_command_is_not_listed_and_a_reference_is(shown):
    assert Command.checked(shown.format("hunter2")).summary == shown.format("***")
    assert Command.checked(shown.format("${KEY}")).summary == shown.format("${KEY}")


@pytest.mark.parametrize(
    "start",
    [
        "mysqldump \\\n  -u root",
        'mysql -e "CALL tidy();"',
        "mysql -e 'SELECT a | b\n FROM c'",
        "mysql 2>&1",
        "ssh db 'cd /srv; mysql",
    ],
)
def test_a_password_of_plain_letters_is_found_anywhere_in_its_command(start):
    text = f"{start} -pletmein shop; find . -print"
    assert Command.checked(text).summary == f"{start} -p***"
    secrets = Secrets()
    secrets.add_found_in(text)
    assert secrets.scrub(b"letmein, print") == b"***, print"


@pytest.mark.parametrize(
    "text",
    [
        "mysql -e 'SELECT 1' shop; find . -print",
        "curl shop.example/api/daily-report > backups.d/dump2.sql",
        "mkdir -p a; cp -pr a b; find . -print0; ssh -p2222 db",
        "mysql --port=3306 -p shop",
        "pg_dump --no-password shop | sort --key=2",
        "sync --token-file /run/token --password-stdin shop",
        "/opt/bin/refresh-token now",
        "curl https://shop.example/api/v2/daily-report.json; aws s3 cp a s3://b/dump2.sql",
    ],
)
def test_a_command_without_a_secret_is_listed_whole(text):
    assert Command.checked(text).summary == text


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [
        ("DB_PORT", "5432", False),
        ("BACKUP_DIR", "/var/backups", False),
        ("AWS_REGION", "eu-west-1", False),
        ("VERBOSE", "true", False),
        ("CARD_PIN", "5432", True),
        ("SLACK", "some words", True),
        ("HOOK_PATH", "/some/words", True),
        ("SESSION_ID", "Zx81kQ0pLm3Vb7Nc5Ty9Wd2E", True),
    ],
)
def test_a_reference_is_secret_unless_it_is_plainly_a_setting(monkeypatch, name, value, is_hidden):
    monkeypatch.setenv(name, value)
    secrets = Secrets()
    resolved = secrets.resolve(f"${{{name}}}").encode()
    assert secrets.scrub(resolved) == (b"***" if is_hidden else value.encode())


@pytest.mark.parametrize(
    "name", ["DB_PASSWORD_ROOT", "PASSWORD_DB", "VAULT_SECRET_ID", "SMTPPASS", "SECRET_CACHE_KEY"]
)
def test_a_literal_secret_is_hidden_whichever_word_ends_its_name(name):
    secrets = Secrets()
    secrets.add_named({name: "letmein", "PASSWORD_FILE": "/run/pw"})
    assert secrets.scrub(b"letmein /run/pw") == b"*** /run/pw"


@pytest.mark.parametrize("name", ["SORT_KEY", "TABLE_PARTITION_KEY", "cacheKey"])
def test_a_key_that_opens_nothing_leaves_a_result_whole(monkeypatch, name):
    monkeypatch.setenv(name, "name")
    secrets = Secrets()
    secrets.add_named({name: secrets.resolve(f"${{{name}}}")})
    result = '{"name":"a","filename":"b"}'
    assert secrets.scrub_json(result) == result


def test_an_http_job_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with pytest.raises(ConfigError, match=r"pip install 'onbeat\[http\] @ git"):
        Scheduler("memory://").http("job", URL)


@pytest.mark.parametrize("text", ["${HOME}", "$${HOME}", "$$${", "$ $$ ${1}"])
def test_literal_text_resolves_to_itself(text):
    assert Secrets().resolve(escape_references(text)) == text


@pytest.mark.parametrize("tail", [True, False])
def test_no_part_of_a_secret_survives_the_cut(tail):
    secrets = Secrets()
    secrets.add("QZQZ7QZQZ")
    secrets.add("7QZQZW")
    for padding in range(MOST_KEPT - 25, MOST_KEPT + 2):
        output, dots = OutputBuffer(secrets, tail=tail), b"." * padding
        for chunk in (dots, b"QZQZ7QZ", b"QZ7QZQZW", dots):
            output.add(chunk)
        assert not set(output.text()) & set("QZW")


@pytest.mark.parametrize(
    "spelling",
    [
        r"a\/b&c d@\u00e9\ud83d\ude00",
        r"a/b\u0026c d@é😀",
        "a/b&c%20d@%C3%A9%F0%9F%98%80",
        "a%2fb%26c+d%40%c3%a9%f0%9f%98%80",
        r"a\/b\u0026c%20d@é😀",
    ],
    ids=["PHP's JSON", "Go's JSON", "a path", "a form", "a URL in JSON"],
)
def test_a_secret_is_hidden_whichever_characters_are_escaped(spelling):
    secrets = Secrets()
    secrets.add("a/b&c d@é😀")
    around = rb"%41\n\ud83d"
    assert secrets.scrub(around + spelling.encode() + around) == around + b"***" + around
    assert secrets.scrub(spelling.encode()) == b"***"


def test_each_line_of_a_secret_is_hidden():
    secrets = Secrets()
    secrets.add("first-line\nsecond-line\n")
    assert secrets.scrub(b"first-line second-line\r\n") == b"*** ***\r\n"
