"""Notices edits of an application's Python files, or of a jobs file, for `onbeat run --reload`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Self

from onbeat._core.errors import ConfigError, OnbeatError, missing_extra
from onbeat.cli.logs import log

# Milliseconds. Writes to a log or a database never pause, and delay an edit by the first.
_LONGEST_BATCH = 200
_WAKE_UP = 100
_NOT_SOURCE = {"__pycache__", "site-packages", "node_modules"}


class Watcher:
    """Watches files on a thread, for the time of a `with` block."""

    def __init__(
        self, folders: Sequence[Path], is_watched: Callable[[Path], bool], *, recursive: bool
    ) -> None:
        if not find_spec("watchfiles"):
            raise missing_extra("--reload needs watchfiles", "reload")
        self._folders = folders
        self._is_watched = is_watched
        self._recursive = recursive
        self._thread = Thread(target=self._watch, name="onbeat-watcher", daemon=True)
        self._has_begun = Event()
        self._has_edits = Event()
        self._stop = Event()
        self._failure: Exception | None = None
        self._lock = Lock()
        self._edited: set[Path] = set()
        self._on_edit: Callable[[], None] = lambda: None

    @classmethod
    def of_application(cls, target: str) -> Self:
        """Watch the Python files below the current directory, and below a target's outside it."""
        folders = [Path.cwd().resolve()]
        file = Path(target.rpartition(":")[0] or target).resolve()
        if file.suffix == ".py" and file.is_file() and not file.is_relative_to(folders[0]):
            folders.append(file.parent)

        def is_source(path: Path) -> bool:
            below = (path.relative_to(each).parts for each in folders if path.is_relative_to(each))
            return path.suffix == ".py" and any(
                not any(part.startswith(".") or part in _NOT_SOURCE for part in parts)
                for parts in below
            )

        return cls(folders, is_source, recursive=True)

    @classmethod
    def of_file(cls, name: str) -> Self:
        """Watch one file. That takes its folder, because editors replace a file to save it."""
        if not (file := Path(name).resolve()).is_file():
            raise ConfigError(f"there is no file {file} for --reload to watch")
        return cls([file.parent], lambda path: path == file, recursive=False)

    def __enter__(self) -> Self:
        """Return once no edit can be missed."""
        self._thread.start()
        self._has_begun.wait()
        if self._failure:
            raise OnbeatError(f"--reload cannot watch {self._folders[0]}: {self._failure}")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def on_edit(self, callback: Callable[[], None]) -> None:
        """Call this after each edit, and now if there has been one."""
        with self._lock:
            self._on_edit = callback
            if self._has_edits.is_set():
                callback()

    def wait_for_edit(self) -> None:
        self._has_edits.wait()

    def drop_bytecode(self) -> None:
        """Delete the cached bytecode of the files that were edited.

        Python would use it after an edit that kept a file's size, within a second of the last.
        """
        with self._lock:
            edited, self._edited = self._edited, set()
        for path in edited:
            if path.suffix == ".py":
                with suppress(OSError):
                    Path(cache_from_source(str(path))).unlink()

    def _watch(self) -> None:
        # Imported here, because it is an extra.
        from watchfiles import watch

        # It logs each change, which in a log file would be the next change.
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        try:
            for changes in watch(
                *self._folders,
                watch_filter=lambda _, path: self._is_watched(Path(path)),
                debounce=_LONGEST_BATCH,
                stop_event=self._stop,
                rust_timeout=_WAKE_UP,
                yield_on_timeout=True,
                recursive=self._recursive,
                ignore_permission_denied=True,
            ):
                self._has_begun.set()
                if changes:
                    self._note({Path(path) for _, path in changes})
        except Exception as error:
            self._failure = error
            if self._has_begun.is_set():
                log.error("edits are no longer noticed: %s", error)
        finally:
            self._has_begun.set()

    def _note(self, paths: set[Path]) -> None:
        log.info("%s has changed", min(paths))
        with self._lock:
            self._edited |= paths
            self._has_edits.set()
            self._on_edit()
