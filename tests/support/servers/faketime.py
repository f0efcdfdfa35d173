import os
from pathlib import Path

from scripts import system_packages
from tests.support.servers.base import SCRIPTS


def faketime_environment(offset: str | None = None, *, file: Path | None = None) -> dict[str, str]:
    """Return variables that shift a child's wall clock, and leave its monotonic clock true.

    `offset` is a sign, a number and one unit: "+3m", "-90s". With `file`, the child reads the
    offset from there whenever it reads the clock; step it by renaming another file over that one,
    so that it is never seen empty. The file starts with `offset`, if one is given.

    Keep the PYTHONPATH that is returned: `time.sleep` fails in the child without it.
    """
    python_path = [str(SCRIPTS / "faketime_site"), os.environ.get("PYTHONPATH")]
    environment = {
        "LD_PRELOAD": str(system_packages.locate("libfaketime")),
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        # This workaround makes timed waits on a condition variable, the GIL's included, end early.
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
    }
    if file is None:
        return environment | {"FAKETIME": offset or "+0"}
    if offset is not None or not file.exists():
        file.write_text(offset or "+0")
    return environment | {"FAKETIME_TIMESTAMP_FILE": str(file.absolute()), "FAKETIME_NO_CACHE": "1"}
