"""One child process of `onbeat run --processes`."""

import os
import sys

from msgspec import Struct

from onbeat.cli import errors
from onbeat.cli.lifeline import Lifeline
from onbeat.cli.logs import LogLevel, install_logging
from onbeat.cli.targets import load_scheduler
from onbeat.model.definitions import decode
from onbeat.model.errors import ConfigError, FormatTooNew

# Flags travel in the environment because any user of the host can read a process's arguments.
FLAGS_VARIABLE = "ONBEAT_WORKER_FLAGS"


class Flags(Struct):
    store: str | None
    namespace: str | None
    log_level: LogLevel | None


def main(target: str) -> int:
    lifeline = Lifeline()
    flags = decode(os.environ.pop(FLAGS_VARIABLE), Flags)
    try:
        # The supervisor has shown the warnings.
        scheduler = load_scheduler(target, flags.store, flags.namespace, show_warnings=False)
        install_logging(flags.log_level)
        # The application may have caught the signal while it was imported.
        if not lifeline.told_to_stop:
            scheduler.run()
    except (ConfigError, FormatTooNew) as error:
        lifeline.give_up(str(error))
        return errors.status_of(error)
    except Exception as error:
        return errors.report(error)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
