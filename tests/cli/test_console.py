"""`onbeat console`, and what it shares with `run --console`."""

import re
import socket
import subprocess
import sys

import pytest

from onbeat import Admin, Scheduler
from onbeat.cli.serving import DEFAULT_BIND, BindAddress
from tests.cli.consoles import TOKEN, client_of
from tests.support.waiting import wait_for
from tests.web.support import token_file

STORE = "sqlite:///shop.db"


@pytest.mark.parametrize(
    ("text", "host", "port", "is_loopback"),
    [
        (DEFAULT_BIND, "127.0.0.1", 8642, True),
        ("80", "127.0.0.1", 80, True),
        (":0", "127.0.0.1", 0, True),
        ("[::1]:65535", "::1", 65535, True),
        ("LocalHost:80", "LocalHost", 80, True),
        ("0.0.0.0:80", "0.0.0.0", 80, False),
        ("[::]:80", "::", 80, False),
        ("127.0.0.1.example:80", "127.0.0.1.example", 80, False),
    ],
)
def test_an_address_is_loopback_unless_it_says_otherwise(text, host, port, is_loopback):
    address = BindAddress.read(text, "--bind")
    assert (*address, address.is_loopback) == (host, port, is_loopback)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        *(
            (["console", "--bind", text], "write PORT, HOST:PORT or [::1]:PORT")
            for text in ("", "localhost", "::1:80", "[db]:80", "http://localhost:80", "\x1b[2J:80")
        ),
        (["console", "--bind", "65536"], "give 1 to 65535"),
        (["run", "app.py", "--console", "localhost"], "--console 'localhost' is not an address"),
        (["run", "app.py", "--hide-arguments"], "give it with --console"),
        (["run", "app.py", "--show-arguments"], "--show-arguments is about the console"),
        (["run", "app.py", "--only-namespace"], "give it with --console"),
        (["run", "app.py", "--all-namespaces"], "--all-namespaces is about the console"),
        (["run", "app.py", "--log-format", "xml"], "'text', 'json'"),
        (["demo", "--bind", "80"], "give it with --console"),
        (["demo", "--console", "--bind", "0.0.0.0:0"], "bind 127.0.0.1"),
    ],
)
def test_bad_usage_has_a_remedy(onbeat, arguments, remedy):
    message = onbeat(*arguments).refusal()
    assert remedy in message
    assert message.isprintable()


@pytest.mark.matrix
@pytest.mark.slow
def test_a_generated_token_reaches_no_log_and_opens_the_store(spawn, declare):
    app = Scheduler(STORE)
    app.every("1h", name="report")(lambda: None)
    declare(app)
    app.admin.close()
    process = spawn("console", "--bind=0", "--store", STORE, "--log-level=debug")
    file = wait_for(lambda: token_file(process.out()), "a token")
    token = file.read_text().strip()
    with client_of(process, token) as client, client_of(process, None) as stranger:
        assert client.base_url.host == "127.0.0.1"
        assert [job["name"] for job in client.items("jobs")] == ["report"]
        assert stranger.get("/api/v1/jobs").status_code == 401
    process.press_ctrl_c()
    result = process.result()
    assert (result.status, token in result.out + result.err, file.exists()) == (0, False, False)
    assert "WARNING" not in result.err


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("run jobs.toml --console=0", ["default"]),
        ("run jobs.toml --console=0 --all-namespaces", ["default", "payroll"]),
        ("console --bind=0", ["default", "payroll"]),
        ("console --bind=0 --only-namespace", ["default"]),
    ],
)
def test_only_a_stores_console_shows_other_namespaces_unasked(spawn, write, command, shown):
    write("jobs.toml", "[jobs.tick]\nevery = '1h'\ncommand = 'true'")
    with Admin(STORE, namespace="payroll") as other:
        other.put_job("pay", {"every": "1h", "command": "true"})
    process = spawn(*command.split(), ONBEAT_STORE=STORE, ONBEAT_TOKEN=TOKEN)
    with client_of(process) as client:
        assert client.items("namespaces") == shown


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize("unreachable_url", ["redis://:{}@127.0.0.1:{}/0"], indirect=True)
def test_it_starts_while_the_store_is_away_and_shows_no_secret(spawn, unreachable_url):
    process = spawn("console", "--bind=0", ONBEAT_STORE=unreachable_url, ONBEAT_TOKEN=TOKEN)
    with client_of(process) as client:
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    process.terminate()
    result = process.result()
    assert (result.status, result.out) == (0, "")
    assert not re.search(f"hunter2|{TOKEN}|Traceback", result.err)


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize(("flags", "seen"), [([], None), (["--show-arguments"], '{"order":7}')])
def test_a_viewer_sees_arguments_only_by_a_flag(spawn, declare, flags, seen):
    app = Scheduler(STORE)

    @app.task(name="charge")
    def charge(order: int) -> None: ...

    declare(app)
    charge.enqueue(7)
    app.admin.close()
    process = spawn("console", "--bind=0", "--store", STORE, *flags, ONBEAT_VIEWER_TOKEN=TOKEN)
    with client_of(process) as viewer:
        assert [run["arguments"] for run in viewer.items("queue")] == [seen]


@pytest.mark.matrix
@pytest.mark.slow
def test_a_file_that_is_missing_is_refused_only_if_nobody_named_it(spawn, folder):
    assert "no store is set" in spawn("console", "--bind=0").result().refusal()
    assert list(folder.iterdir()) == []
    process = spawn("console", "--bind=0", "--store", STORE, ONBEAT_TOKEN=TOKEN)
    with client_of(process) as client:
        assert client.items("jobs") == []
    assert "does not exist yet" in process.err()


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["run", "jobs.toml", "--processes=2", "--console"], ["demo", "--console", "--bind"]],
    ids=["run", "demo"],
)
def test_a_busy_port_is_refused_before_anything_runs(spawn, write, command):
    write("jobs.toml", "[jobs.tick]\nevery = '1s'\ncommand = 'true'")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        message = spawn(*command, str(port), ONBEAT_STORE=STORE).result().refusal()
    assert f"127.0.0.1:{port}" in message
    assert "in use; choose another" in message


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "flag", "extra"),
    [("starlette", "--bind=0", "web"), ("apprise", "--alert=json://127.0.0.1", "alerts")],
)
def test_a_missing_extra_is_named(library, flag, extra):
    result = python(
        f"import sys; sys.modules[{library!r}] = None; from onbeat.cli import main; "
        f"sys.exit(main(['console', '--store={STORE}', {flag!r}]))"
    )
    assert result.returncode == 2
    assert result.stderr.endswith(f"pip install 'onbeat[{extra}] @ git+URL'\n")


@pytest.mark.slow
def test_a_command_that_does_not_serve_imports_no_extra():
    result = python(
        "import sys, onbeat.cli.supervisor.worker; from onbeat.cli import main\n"
        "for words in ['--help', 'console --help', 'nodes --store memory://']:\n"
        "    assert main(words.split()) == 0\n"
        "extras = {'fastapi', 'starlette', 'uvicorn', 'jinja2', 'apprise', 'prometheus_client'}\n"
        "print(extras & set(sys.modules))"
    )
    assert result.stdout.splitlines()[-1] == "set()", result.stderr
