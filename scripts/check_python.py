"""Explains why this Python cannot create the environment. Old versions must be able to parse it."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        "onbeat needs Python 3.11 or newer, but " + sys.executable + " is "
        + sys.version.split()[0] + ". Name another one: make PYTHON=python3.11 ..."
    )  # fmt: skip

try:
    import ensurepip  # noqa: F401
    import venv  # noqa: F401
except ImportError:
    sys.exit(
        sys.executable + " cannot create virtual environments. On Debian or Ubuntu, run:\n\n"
        "    sudo apt-get install python3." + str(sys.version_info[1]) + "-venv\n"
    )
