"""Finds the programs that the tests need. Run as a script, installs those that are missing."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_UNPACKED_PROMTOOL = Path(__file__).resolve().parents[1] / ".venv/bin/promtool"
_HOW_TO_GET_PROMTOOL = (
    "Not installed: promtool. On Debian or Ubuntu, run `apt-get update` and `make system-packages`;"
    "\nelsewhere, put the promtool of a Prometheus release on PATH.\n"
)


def _find_on_path(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found) if found else None


def _find_postgres_folder() -> Path | None:
    # Debian's folders come first, newest first: PATH may hold only clients, links or wrappers.
    folders = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"),
        key=lambda folder: [int(number) for number in re.findall(r"\d+", folder.parent.name)],
        reverse=True,
    )
    if on_path := _find_on_path("postgres"):
        folders.append(on_path.resolve().parent)
    for folder in folders:
        if all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres")):
            return folder
    return None


def _find_libfaketime() -> Path | None:
    # The MT build is the one that is safe in a process with threads.
    for pattern in ("lib/*", "lib", "lib64", "local/lib"):
        for library in Path("/usr").glob(f"{pattern}/faketime/libfaketimeMT.so.1"):
            return library
    return None


def _find_mariadb_program(name: str) -> Path | None:
    # The server is in sbin, which an ordinary user's PATH leaves out.
    return _find_on_path(name) or _find_file(f"/usr/sbin/{name}")


def _find_mariadb_server() -> Path | None:
    # Desktops install the server's core, which cannot load time zones.
    has_tools = all(map(_find_mariadb_program, ("mariadb-install-db", "mariadb-tzinfo-to-sql")))
    return _find_mariadb_program("mariadbd") if has_tools else None


def _find_zone_folder() -> Path | None:
    zone = _find_file("/usr/share/zoneinfo/Asia/Tokyo")
    return zone.parents[1] if zone else None


def _find_file(path: str) -> Path | None:
    return Path(path) if Path(path).is_file() else None


FINDERS_BY_PACKAGE: dict[str, Callable[[], Path | None]] = {
    "postgresql": _find_postgres_folder,
    "redis-server": lambda: _find_on_path("redis-server"),
    "mariadb-server": _find_mariadb_server,
    "tzdata": _find_zone_folder,
    "zookeeper": lambda: _find_file("/usr/share/java/zookeeper.jar"),
    "default-jre-headless": lambda: _find_on_path("java"),
    "libfaketime": _find_libfaketime,
    "openssl": lambda: _find_on_path("openssl"),
    "chromium": lambda: _find_on_path("chromium") or _find_on_path("chromium-browser"),
}


def locate(package: str) -> Path:
    """Return the program, library or folder of programs that a Debian package provides."""
    found = FINDERS_BY_PACKAGE[package]()
    if found is None:
        raise FileNotFoundError(_how_to_install([package]))
    return found


def locate_mariadb_tool(name: str) -> Path:
    found = _find_mariadb_program(name)
    if found is None:
        raise FileNotFoundError(_how_to_install(["mariadb-server"]))
    return found


def locate_promtool() -> Path:
    found = _find_promtool()
    if found is None:
        raise FileNotFoundError(_HOW_TO_GET_PROMTOOL)
    return found


def _find_promtool() -> Path | None:
    return _find_on_path("promtool") or _find_file(str(_UNPACKED_PROMTOOL))


def _unpack_promtool() -> None:
    """Unpacked, because installing `prometheus` would start a server, and again at every boot."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        return
    print("Unpacking promtool", flush=True)
    # Only later releases have a package for it alone.
    for package in ("promtool", "prometheus"):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["apt-get", "download", package], cwd=folder, capture_output=True)
            for archive in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
            if program := _find_file(f"{folder}/usr/bin/promtool"):
                _UNPACKED_PROMTOOL.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(program, _UNPACKED_PROMTOOL)
                return


def _missing_packages() -> list[str]:
    return [package for package, find in FINDERS_BY_PACKAGE.items() if find() is None]


def _apt_commands(packages: list[str]) -> list[list[str]]:
    return [
        ["apt-get", "update"],
        ["apt-get", "install", "--yes", "--no-install-recommends", *packages],
    ]


def _how_to_install(packages: list[str]) -> str:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    command = " && ".join(shlex.join(sudo + command) for command in _apt_commands(packages))
    return f"Not installed: {', '.join(packages)}. On Debian or Ubuntu, run:\n\n    {command}\n"


def _has_passwordless_sudo() -> bool:
    if shutil.which("sudo") is None:
        return False
    return subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0


def _install(packages: list[str]) -> None:
    prefix = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if shutil.which("apt-get") is None or (prefix and not _has_passwordless_sudo()):
        return
    print(f"Installing {', '.join(packages)}" if packages else "Updating apt's lists", flush=True)
    for command in _apt_commands(packages):
        # Unchecked, because one unrelated broken source fails the update but not the install.
        subprocess.run(
            [*prefix, "env", "DEBIAN_FRONTEND=noninteractive", *command], stdin=subprocess.DEVNULL
        )


def main() -> None:
    if missing := _missing_packages():
        _install(missing)
    if still_missing := _missing_packages():
        sys.exit(_how_to_install(still_missing))
    if _find_promtool() is None:
        _unpack_promtool()
    if _find_promtool() is None:
        # A fresh image has no package lists. Installing nothing fetches them.
        _install([])
        _unpack_promtool()
    if _find_promtool() is None:
        sys.exit(_HOW_TO_GET_PROMTOOL)


if __name__ == "__main__":
    main()
