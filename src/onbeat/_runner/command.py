"""One attempt of a command job: its environment, its shell, its result and its outcome.

A command must be gone before its run or its lock can pass on. So a node that is cut off sends
SIGTERM a fifth of `node_timeout` before that, and SIGKILL no later than a tenth before. After a
lost lock, SIGKILL comes within a twentieth of `at_most`. A lock with `keep_alive=False` is meant to
run out, and ends nothing. The outcome is recorded once all the processes are gone.
"""

import logging
import math
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from onbeat._core.actions import Command
from onbeat._core.runtime import require_posix
from onbeat._runner.context import RunContext, attempt_of, run_variables, sharding_context
from onbeat._runner.failures import run_failure
from onbeat._runner.processes import Account, CommandSession, account_of, signal_name
from onbeat._runner.redaction import OutputBuffer, Secrets

log = logging.getLogger("onbeat.runs")

_DEFAULT_SHELL = "/bin/sh"
_PIPEFAIL = ("-o", "pipefail")
_WITH_PIPEFAIL = re.compile(r"(?:bash|zsh|m?ksh|ash|yash)[-0-9.]*")
# Makes bash act as dash does: no start-up file, no {a,b}, and an `echo` that reads backslashes.
_AS_DASH = ("--norc", "+B", "-O", "xpg_echo")
# $NAME, ${NAME}, and forms such as ${NAME:?unset}.
_EXPANDED = re.compile(r"\$\{?([A-Za-z_][A-Za-z0-9_]*)")
_LARGEST_RESULT = 64 * 1024
# As a shell reports SIGPIPE.
_BROKEN_PIPE = 141


class HeldLock(NamedTuple):
    """The lock that a command job holds. The command cannot check it, so losing it ends the run."""

    name: str
    is_lost: Callable[[], bool]
    # Seconds that the command may then take to end.
    grace: float


NO_LOCK = HeldLock("", lambda: False, math.inf)


def run_command(command: Command, run: RunContext, lock: HeldLock) -> None:
    """Run the command to its end, and raise unless it succeeded. Its output goes in the attempt."""
    require_posix("a command job")
    attempt = attempt_of(run)
    attempt.output = ""
    secrets, account = Secrets(), account_of(command.user)
    job_variables, stdin = _resolve_references(command, account, secrets)
    output = OutputBuffer(secrets, tail=True)

    def warn(text: str) -> None:
        log.warning("%s (run %s): %s", run.job, run.id, text)
        output.add(f"\n[onbeat: {text}]\n".encode())

    with ExitStack() as cleanup:
        result_file = _result_path(account, cleanup)
        variables = account.variables | job_variables | _onbeat_variables(run, result_file)
        stdin_file = _file_of(stdin, cleanup)
        run.check()
        try:
            argv, cwd = _argv(command, run), _working_folder(command.cwd, variables.get("HOME", ""))
            session = CommandSession(
                argv, account, output.add, cleanup, cwd=cwd, env=variables, stdin=stdin_file
            )
        except (OSError, ValueError) as error:
            raise run_failure(f"it could not be started: {error}") from None
        ended_by_itself = session.wait(give_up=lambda: run.cancelled or lock.is_lost())
        if not ended_by_itself:
            session.end(
                lock.grace if lock.is_lost() else math.inf,
                out_of_time=lambda: attempt.clock.monotonic() >= attempt.stop.kill_at,
            )
        attempt.result = _read_result(result_file, secrets, warn)
        attempt.output = output.text()
    if not (ended_by_itself or attempt.stop.noticed):
        raise run_failure(f"it was ended, because its lock {lock.name!r} was lost")
    if attempt.stop.noticed or session.code != 0:
        raise run_failure(_describe_exit(session.code, command))


def _resolve_references(
    command: Command, account: Account, secrets: Secrets
) -> tuple[dict[str, str], str]:
    """The job's own variables and its stdin, filled in. `secrets` learns all it may print."""
    variables = {name: secrets.resolve(value) for name, value in command.env.items()}
    stdin = secrets.resolve(command.stdin or "")
    # The shell expands these itself.
    inherited = account.variables.keys() - variables.keys()
    for name in set(_EXPANDED.findall(command.text)) & inherited:
        secrets.add_variable(name)
    # A program may print a variable that the job never names.
    secrets.add_named(account.variables | variables)
    secrets.add_found_in(command.text)
    secrets.add_found_in(stdin)
    return variables, stdin


def _result_path(account: Account, cleanup: ExitStack) -> Path:
    """Where the command may write its result, in a temporary folder that its user owns."""
    folder = tempfile.TemporaryDirectory(prefix="onbeat-", ignore_cleanup_errors=True)
    account.give(cleanup.enter_context(folder))
    return Path(folder.name, "result.json")


def _onbeat_variables(run: RunContext, result_file: Path) -> dict[str, str]:
    variables = run_variables(run) | {"RESULT_FILE": str(result_file)}
    return {f"ONBEAT_{name}": value for name, value in variables.items()}


def _argv(command: Command, run: RunContext) -> list[str]:
    extra = [sharding_context(run)] if command.sharding_context else []
    if not isinstance(command.command, str):
        return [*command.command, *extra]
    text = f'{command.command.rstrip()} "$@"' if extra else command.command
    return [*_shell_of(command), "-c", text, command.shell or _DEFAULT_SHELL, *extra]


def _shell_of(command: Command) -> list[str]:
    """The shell and its options, which `-c` and the command's text are to follow."""
    shell = command.shell or _DEFAULT_SHELL
    if not command.checks_pipelines:
        return [shell]
    name = Path(shell).name
    if _WITH_PIPEFAIL.fullmatch(name):
        return [shell, *_PIPEFAIL]
    if name not in ("sh", "dash"):
        return [shell]
    if _has_pipefail(_DEFAULT_SHELL):
        return [_DEFAULT_SHELL, *_PIPEFAIL]
    if bash := shutil.which("bash", path=f"{os.defpath}:/usr/local/bin"):
        return [bash, *_AS_DASH, *_PIPEFAIL]
    raise run_failure(
        f"this node's {_DEFAULT_SHELL} cannot tell whether a stage of its pipeline fails; "
        "install bash, or set pipefail to false to go by the last stage alone"
    )


@cache
def _has_pipefail(shell: str) -> bool:
    """Whether a shell takes `-o pipefail`.

    It goes by the output, because the status is lost if the application ignores SIGCHLD.
    """
    probe = subprocess.run(
        [shell, *_PIPEFAIL, "-c", "echo yes"], stdin=subprocess.DEVNULL, capture_output=True, env={}
    )
    return probe.stdout == b"yes\n"


def _working_folder(cwd: str | None, home: str) -> str | None:
    if cwd == "~":
        # Many system accounts have no home, and cron runs their commands all the same.
        return home if home and os.access(home, os.F_OK) else "/"
    if home and cwd and cwd.startswith("~/"):
        return home + cwd[1:]
    return cwd


def _file_of(text: str, cleanup: ExitStack) -> IO[bytes]:
    """An open file that holds `text`, to be the command's stdin.

    A pipe would need feeding. The file is in memory where possible, as it may hold secrets.
    """
    in_memory = hasattr(os, "memfd_create")
    file = cleanup.enter_context(
        os.fdopen(os.memfd_create("stdin"), "w+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    )
    file.write(text.encode(errors="surrogateescape"))
    file.seek(0)
    return file


def _read_result(path: Path, secrets: Secrets, warn: Callable[[str], None]) -> str | None:
    """The JSON that the command left as its result, with secrets hidden, or None.

    The work is done by now, so a bad result only gives a warning, and is no reason to do it again.
    """
    try:
        # The command may be another user's, and must not have the node read some other file.
        with open(path, "rb", opener=_open_without_following) as file:
            details = os.fstat(file.fileno())
            if not stat.S_ISREG(details.st_mode) or details.st_nlink != 1:
                raise OSError
            data = file.read(_LARGEST_RESULT + 1)
        if len(data) > _LARGEST_RESULT:
            warn(f"its result is not kept, because it is over {_LARGEST_RESULT:,} bytes")
        elif text := data.decode("utf-8-sig").strip():
            return secrets.scrub_json(msgspec.json.format(text, indent=-1))
    except FileNotFoundError:
        pass
    except OSError:
        warn("its result is not kept, because ONBEAT_RESULT_FILE is no plain, readable file")
    except (ValueError, RecursionError, msgspec.DecodeError):
        warn("its result is not kept, because it is not JSON")
    return None


def _open_without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _describe_exit(code: int | None, command: Command) -> str:
    if code is None:
        return "its exit status is unknown, because the application ignores SIGCHLD or reaped it"
    if code == _BROKEN_PIPE and command.checks_pipelines:
        return (
            f"exited with status {code}, as when `head` or `grep -q` cuts off an earlier stage of "
            "a pipeline; if that is meant, set pipefail to false"
        )
    return f"exited with status {code}" if code >= 0 else f"killed by {signal_name(-code)}"
