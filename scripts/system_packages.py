"""Finds the programs that the tests need. Run as a script, installs those that are missing.

With the argument `mysql` it installs MySQL itself, which only `make test-matrix` needs.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_VENV = Path(__file__).resolve().parents[1] / ".venv"
_UNPACKED_PROMTOOL = _VENV / "bin/promtool"
_UNPACKED_PGBOUNCER = _VENV / "pgbouncer/pgbouncer"
_UNPACKED_NGINX = _VENV / "bin/nginx"
_MYSQL_FOLDER = _VENV.with_name(".venv-mysql")
_HOW_TO_GET_MYSQL = (
    "Not installed: MySQL 8 or later, which MariaDB cannot stand in for here. Install micromamba\n"
    "and run `make test-matrix`, which then fetches it; or put MySQL's own mysqld on PATH.\n"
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


def _find_server_program(name: str) -> Path | None:
    # Servers are in sbin, which an ordinary user's PATH leaves out.
    return _find_on_path(name) or _find_file(f"/usr/sbin/{name}")


def _find_mariadb_server() -> Path | None:
    # Desktops install the server's core, which cannot load time zones.
    has_tools = all(map(_find_server_program, ("mariadb-install-db", "mariadb-tzinfo-to-sql")))
    return _find_server_program("mariadbd") if has_tools else None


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
    found = _find_server_program(name)
    if found is None:
        raise FileNotFoundError(_how_to_install(["mariadb-server"]))
    return found


def locate_mysql() -> Path:
    found = _find_mysql()
    if found is None:
        raise FileNotFoundError(_HOW_TO_GET_MYSQL)
    return found


@cache
def _find_mysql() -> Path | None:
    """MariaDB also installs a mysqld, so each is asked what it is."""
    for folder in (_MYSQL_FOLDER / "bin", *os.get_exec_path(), "/usr/sbin"):
        if program := shutil.which("mysqld", path=folder):
            asked = subprocess.run([program, "--version"], capture_output=True, text=True)
            if asked.returncode == 0 and "mariadb" not in asked.stdout.lower():
                return Path(program)
    return None


def _install_mysql() -> None:
    """Debian has no package of it, and Ubuntu's would remove MariaDB."""
    if not (_MYSQL_FOLDER / "bin/mysqld").exists() and shutil.which("micromamba"):
        print("Installing MySQL", flush=True)
        source = ["--override-channels", "--channel", "conda-forge", "mysql-server>=8.0.17"]
        subprocess.run(
            ["micromamba", "create", "--yes", "--quiet", "--prefix", str(_MYSQL_FOLDER), *source]
        )
    if _find_mysql() is None:
        sys.exit(_HOW_TO_GET_MYSQL)


def locate_promtool() -> Path:
    return _locate_unpacked("promtool")


def locate_pgbouncer() -> Path:
    """The libraries that it needs and the system lacks are beside it."""
    return _locate_unpacked("pgbouncer")


def locate_nginx() -> Path:
    return _locate_unpacked("nginx")


def _locate_unpacked(program: str) -> Path:
    found = _find_unpacked(program)
    if found is None:
        raise FileNotFoundError(_how_to_unpack(program))
    return found


def _find_unpacked(program: str) -> Path | None:
    return _find_server_program(program) or _find_file(str(_UNPACKED[program][0]))


def _how_to_unpack(program: str) -> str:
    return (
        f"Not installed: {program}. On Debian or Ubuntu, run `apt-get update` and "
        f"`make system-packages`;\nelsewhere, put {program} on PATH.\n"
    )


@contextmanager
def _contents_of(*packages: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", *packages], cwd=folder, capture_output=True)
        for archive in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
        yield Path(folder)


def _unpack_promtool() -> None:
    # Only later releases have a package for it alone.
    for package in ("promtool", "prometheus"):
        with _contents_of(package) as root:
            if program := _find_file(f"{root}/usr/bin/promtool"):
                shutil.move(program, _UNPACKED_PROMTOOL)
                return


def _unpack_pgbouncer() -> None:
    simulation = ["apt-get", "install", "--simulate", "--no-install-recommends", "pgbouncer"]
    plan = subprocess.run(simulation, capture_output=True, text=True).stdout
    with _contents_of("pgbouncer", *re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE)) as root:
        # The program comes last, since it is the sign that all is there.
        for file in (*root.glob("**/lib*.so.*"), *root.glob("usr/sbin/pgbouncer")):
            shutil.copy(file, _UNPACKED_PGBOUNCER.parent)


def _unpack_nginx() -> None:
    # Older releases have the program in the second.
    with _contents_of("nginx", "nginx-light") as root:
        if program := _find_file(f"{root}/usr/sbin/nginx"):
            shutil.move(program, _UNPACKED_NGINX)


# Installing their packages would start a server, and again at every boot.
_UNPACKED: dict[str, tuple[Path, Callable[[], None]]] = {
    "promtool": (_UNPACKED_PROMTOOL, _unpack_promtool),
    "pgbouncer": (_UNPACKED_PGBOUNCER, _unpack_pgbouncer),
    "nginx": (_UNPACKED_NGINX, _unpack_nginx),
}


def _unpack(program: str) -> None:
    if shutil.which("apt-get") and shutil.which("dpkg-deb"):
        print(f"Unpacking {program}", flush=True)
        place, unpack = _UNPACKED[program]
        place.parent.mkdir(parents=True, exist_ok=True)
        unpack()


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
    for program in _UNPACKED:
        if _find_unpacked(program) is None:
            _unpack(program)
        if _find_unpacked(program) is None:
            # A fresh image has no package lists. Installing nothing fetches them.
            _install([])
            _unpack(program)
        if _find_unpacked(program) is None:
            sys.exit(_how_to_unpack(program))


if __name__ == "__main__":
    if sys.argv[1:] == ["mysql"]:
        _install_mysql()
    else:
        main()
