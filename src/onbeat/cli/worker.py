"""One child process of `onbeat run --processes`."""

import os
import sys

from msgspec import Struct

from onbeat.cli import errors
from onbeat.cli.allowing import Allowed
from onbeat.cli.lifeline import Lifeline
from onbeat.cli.logs import LogLevel, install_logging
from onbeat.cli.reloading import Handout, Hangups
from onbeat.cli.targets import load_scheduler
from onbeat.model.definitions import decode
from onbeat.model.errors import ConfigError, FormatTooNew
from onbeat.scheduler import Scheduler

# Flags travel in the environment because any user of the host can read a process's arguments.
FLAGS_VARIABLE = "ONBEAT_WORKER_FLAGS"


class Flags(Struct):
    store: str | None
    namespace: str | None
    log_level: LogLevel | None
    # The descriptor of a `Handout`, which stands in for the target.
    handout: int | None = None
    allowed: Allowed | None = None


def main(target: str) -> int:
    flags = decode(os.environ.pop(FLAGS_VARIABLE), Flags)
    # Before the lifeline, which may have a SIGHUP waiting.
    handed = None if flags.handout is None else (Handout(flags.handout), Hangups())
    lifeline = Lifeline()
    try:
        if handed:
            scheduler = _following(*handed, flags)
        else:
            # The supervisor has shown the warnings.
            scheduler = load_scheduler(target, flags.store, flags.namespace, show_warnings=False)
        install_logging(flags.log_level)
        if flags.allowed:
            flags.allowed.apply(scheduler)
        # The application may have caught the signal while it was imported.
        if not lifeline.told_to_stop:
            scheduler.run()
    except (ConfigError, FormatTooNew) as error:
        lifeline.give_up(str(error))
        return errors.status_of(error)
    except Exception as error:
        return errors.report(error)
    return 0


def _following(handout: Handout, hangups: Hangups, flags: Flags) -> Scheduler:
    scheduler = handout.read().scheduler(flags.store, flags.namespace)
    hangups.answer(lambda: handout.read().apply(scheduler))
    return scheduler


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
