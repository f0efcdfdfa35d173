"""One attempt of a command job."""

import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import msgspec

from onbeat.context import RunContext
from onbeat.handlers import briefing
from onbeat.handlers.excerpts import Excerpt
from onbeat.handlers.failures import setback
from onbeat.handlers.process import signal_name
from onbeat.handlers.secrets import Secrets
from onbeat.handlers.spawned import Spawned
from onbeat.handlers.users import account_of
from onbeat.handlers.variables import inherited_variables
from onbeat.model.actions import Command
from onbeat.model.platforms import require_posix

log = logging.getLogger("onbeat.runs")

_SHELL = "/bin/sh"
# Also in forms such as ${NAME:?unset}.
_EXPANDED = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)")
_LARGEST_RESULT = 64 * 1024
# Seconds for a process such as the `tee` in `> >(tee log)` to finish after the command.
_LINGER = 1.0
_LEFT_BEHIND = "it left processes running, which were ended; have it `wait` for them"


def run_command(command: Command, run: RunContext) -> None:
    require_posix("a command job")
    run._output = ""
    secrets, account = Secrets(), account_of(command.user)
    own = {name: secrets.resolve(value) for name, value in command.env.items()}
    stdin = secrets.resolve(command.stdin or "")
    # The shell expands these itself.
    for name in _EXPANDED.findall(command.text):
        secrets.note_variable(name)
    output = Excerpt(secrets, tail=True)

    def remark(text: str) -> None:
        log.warning("%s (run %s): %s", run.job, run.id, text)
        output.add(f"\n[onbeat: {text}]\n".encode())

    with ExitStack() as cleanup:
        folder = tempfile.TemporaryDirectory(prefix="onbeat-", ignore_cleanup_errors=True)
        account.give(cleanup.enter_context(folder))
        result_file = Path(folder.name, "result.json")
        facts = briefing.facts(run) | {"RESULT_FILE": str(result_file)}
        given = {f"ONBEAT_{name}": value for name, value in facts.items()}
        source = _file_of(stdin, cleanup)
        variables = inherited_variables() | account.variables | own | given
        run.check()
        try:
            words, cwd = _words(command, run), _folder(command.cwd, variables.get("HOME", ""))
            spawned = Spawned(
                words, account, output.add, cleanup, cwd=cwd, env=variables, stdin=source
            )
        except (OSError, ValueError) as error:
            raise setback(f"it could not be started: {error}") from None
        spawned.wait_for_exit(give_up=lambda: run.cancelled)
        if not spawned.exited:
            spawned.end()
        elif not spawned.wait_for_group(_LINGER):
            spawned.end()
            remark(_LEFT_BEHIND)
        run._result = _result(result_file, secrets, remark)
        run._output = output.text()
    if run._stop.noticed or spawned.code != 0:
        raise setback(_fate(spawned.code))


def _words(command: Command, run: RunContext) -> list[str]:
    extra = [briefing.sharding_context(run)] if command.sharding_context else []
    if not isinstance(command.command, str):
        return [*command.command, *extra]
    shell = command.shell or _SHELL
    text = f'{command.command.rstrip()} "$@"' if extra else command.command
    return [shell, "-c", text, shell, *extra]


def _folder(cwd: str | None, home: str) -> str | None:
    if cwd == "~":
        # Many system accounts have no home, and cron runs their commands all the same.
        return home if home and os.access(home, os.F_OK) else "/"
    return home + cwd[1:] if home and cwd and cwd.startswith("~/") else cwd


def _file_of(text: str, cleanup: ExitStack) -> IO[bytes]:
    """Not a pipe, which would need feeding. In memory where possible, as it may hold secrets."""
    in_memory = hasattr(os, "memfd_create")
    file = cleanup.enter_context(
        os.fdopen(os.memfd_create("stdin"), "w+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    )
    file.write(text.encode(errors="surrogateescape"))
    file.seek(0)
    return file


def _result(path: Path, secrets: Secrets, remark: Callable[[str], None]) -> str | None:
    """The work is done by now, so a bad result is no reason to do it again."""
    try:
        # The command may be another user's, and must not have the node read some other file.
        with open(path, "rb", opener=_open_warily) as file:
            details = os.fstat(file.fileno())
            if not stat.S_ISREG(details.st_mode) or details.st_nlink != 1:
                raise OSError
            data = file.read(_LARGEST_RESULT + 1)
        if len(data) > _LARGEST_RESULT:
            remark(f"its result is not kept, because it is over {_LARGEST_RESULT:,} bytes")
        elif text := secrets.scrub(data).decode("utf-8-sig").strip():
            return msgspec.json.format(text, indent=-1)
    except FileNotFoundError:
        pass
    except OSError:
        remark("its result is not kept, because ONBEAT_RESULT_FILE is no plain, readable file")
    except (ValueError, RecursionError, msgspec.DecodeError):
        remark("its result is not kept, because it is not JSON")
    return None


def _fate(code: int | None) -> str:
    if code is None:
        return "its exit status is unknown, because the application ignores SIGCHLD or reaped it"
    return f"exited with status {code}" if code >= 0 else f"killed by {signal_name(-code)}"


def _open_warily(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
