"""A backup's file: a stream of items as JSON Lines. `docs/data.md` describes the format."""

import codecs
import os
import stat
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple

from onbeat._core.errors import ConfigError, OnbeatError
from onbeat._core.limits import LimitEntry
from onbeat._core.records import Job, KvEntry, Node, Run
from onbeat._transfer.loading import load
from onbeat._transfer.reading import read_header, read_items
from onbeat._transfer.stream import (
    PAGE_RECORDS,
    RECORDS,
    VERSION,
    Decided,
    Declared,
    Header,
    Item,
    LastToken,
    OnProgress,
    RecordCounts,
    counted_as,
)
from onbeat.stores import NamespaceHandle
from onbeat.stores.protocols import FORMAT

# A path, or a file that is open in binary mode.
BackupFile: TypeAlias = str | os.PathLike[str] | IO[bytes]

_START = b'{"onbeat_backup":'
_LONGEST_HEADER = 4096
# Far above any record, and any manifest within the limit on jobs.
_LONGEST_LINE = 256 * 1024 * 1024
_COMPRESSED = "it is compressed with {0}; pipe it in, as in `{0} -dc FILE | onbeat restore -`"
_OTHER_FILES = {
    b"\x1f\x8b": _COMPRESSED.format("gzip"),
    b"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd"),
    b"\xfd7zXZ": _COMPRESSED.format("xz"),
    b"BZh": _COMPRESSED.format("bzip2"),
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"SQLite format 3": "it is an SQLite database; use `onbeat copy --from sqlite:///FILE`",
    **dict.fromkeys(
        (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"\0{"),
        "it is UTF-16 or UTF-32 text, as PowerShell's > writes; convert it to UTF-8",
    ),
}


class _Version(Struct):
    """The part of the header that every version will have."""

    onbeat_backup: int


class _End(Struct):
    counts: dict[str, int]
    # Of all the earlier lines, each with one line feed.
    sha256: str


class _Line(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A line after the header, which has exactly one of these."""

    manifest: Declared | None = None
    controls: Decided | None = None
    job: Job | None = None
    limit: LimitEntry | None = None
    run: Run | None = None
    node: Node | None = None
    entry: KvEntry | None = None
    token: LastToken | None = None
    end: _End | None = None


_TYPES = (Declared, Decided, Job, LimitEntry, Run, Node, KvEntry, LastToken, _End)
_FIELD_OF: dict[type, str] = dict(zip(_TYPES, _Line.__struct_fields__, strict=True))
_decode_line = msgspec.json.Decoder(_Line).decode
_encode = msgspec.json.Encoder().encode


def backup(source: NamespaceHandle, file: BackupFile, on_progress: OnProgress) -> RecordCounts:
    """Write the namespace to a file. A path gets the file only once that is whole."""
    store = source.use_without_creating()
    header = read_header(store, source.namespace, source.url)
    try:
        with _created(file) as output:
            return _write(output, header, read_items(store), on_progress)
    except OSError as error:
        raise OnbeatError(f"cannot write {_name_of(file)}: {error.strerror or error}") from None


def restore(target: NamespaceHandle, file: BackupFile, on_progress: OnProgress) -> RecordCounts:
    """Load a backup. Unless it is a pipe, all of it is checked before anything is written."""
    name = _name_of(file)
    try:
        with _opened(file) as source:
            if source.seekable():
                start = source.tell()
                for count, _ in enumerate(_Reader(source, name).items(), 1):
                    if not count % PAGE_RECORDS:
                        on_progress("checking the file", count)
                source.seek(start)
            reader = _Reader(source, name)
            if not target.is_named and reader.header.namespace != target.namespace:
                raise ConfigError(
                    f"{name} is a backup of the namespace {reader.header.namespace!r}; name the "
                    f"one to restore it into, as with --namespace {reader.header.namespace}"
                )
            return load(target, reader.header, reader.items(), on_progress)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror or error}") from None


def _name_of(file: BackupFile) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the stream"


# Writing


def _write(
    output: IO[bytes], header: Header, items: Iterable[Item], on_progress: OnProgress
) -> RecordCounts:
    output.write(line := _encode(header) + b"\n")
    digest, counts = sha256(line), Counter[str]()
    for count, item in enumerate(items, 1):
        output.write(line := _encode({_FIELD_OF[type(item)]: item}) + b"\n")
        digest.update(line)
        if isinstance(item, RECORDS):
            counts[counted_as(item)] += 1
        if not count % PAGE_RECORDS:
            on_progress("saving", count)
    totals = RecordCounts(**counts)
    output.write(_encode(_Line(end=_End(asdict(totals), digest.hexdigest()))) + b"\n")
    output.flush()
    return totals


@contextmanager
def _created(file: BackupFile) -> Iterator[IO[bytes]]:
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(file)
    if path.exists() and not stat.S_ISREG(path.stat().st_mode):
        # A named pipe or a device must not be replaced. A folder fails here.
        with path.open("wb") as output:
            yield output
        return
    path = path.resolve()
    with suppress(FileNotFoundError), path.open("rb") as old:
        start = old.read(_LONGEST_HEADER).removeprefix(codecs.BOM_UTF8)
        if start and not start.startswith(_START):
            raise ConfigError(f"{file} exists, and is not a backup; choose another name")
    # Only its owner may read what `mkstemp` creates.
    descriptor, partial_path = tempfile.mkstemp(".partial", f".{path.name[:40]}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as output:
            yield output
            os.fsync(descriptor)
        Path(partial_path).replace(path)
    finally:
        Path(partial_path).unlink(missing_ok=True)
    _flush_folder(path.parent)


def _flush_folder(folder: Path) -> None:
    """Make a renaming outlast a crash, where the system lets a folder be flushed."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# Reading


@contextmanager
def _opened(file: BackupFile) -> Iterator[IO[bytes]]:
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb") as source:
            yield source
    else:
        yield file


class _Reader:
    """Reads a backup's header at once, and then its items. It raises `ConfigError` at a fault."""

    def __init__(self, source: IO[bytes], name: str) -> None:
        self._source = source
        self._name = name
        first = source.readline(_LONGEST_HEADER).removeprefix(codecs.BOM_UTF8)
        self.header = self._read_header(first)
        self._digest = sha256(first.strip() + b"\n")

    def _read_header(self, line: bytes) -> Header:
        name = self._name
        if not line:
            raise ConfigError(f"{name} is empty; the backup that wrote it must have failed")
        if b'"onbeat_backup"' not in line and not _START.startswith(line):
            causes = (cause for start, cause in _OTHER_FILES.items() if line.startswith(start))
            cause = next(causes, "its first line is not one that `onbeat backup` writes")
            raise ConfigError(f"{name} is not an onbeat backup: {cause}")
        try:
            if (version := msgspec.json.decode(line, type=_Version).onbeat_backup) > VERSION:
                raise self._too_new(f"version {version} of the file", VERSION)
            header = msgspec.json.decode(line, type=Header)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._unreadable(1, line, error) from None
        if header.format > FORMAT:
            raise self._too_new(f"store format {header.format}", FORMAT)
        return header

    def items(self) -> Iterator[Item]:
        """Yield the items. Only if this ends without an error were they whole and sound."""
        lines = enumerate(iter(partial(self._source.readline, _LONGEST_LINE), b""), 2)
        counts, number = Counter[str](), 1
        for number, line in lines:
            # An editor, or a transfer as text, may have changed the ends of lines.
            if not (text := line.strip()):
                continue
            try:
                found = [each for each in astuple(_decode_line(text)) if each is not None]
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise self._unreadable(number, line, error) from None
            if len(found) != 1:
                raise self._damaged(f"line {number:,} does not hold one record")
            if isinstance(item := found[0], _End):
                self._check_end(item, counts)
                if extra := next((at for at, rest in lines if rest.strip()), None):
                    raise self._damaged(f"it goes on after its end, at line {extra:,}")
                return
            self._digest.update(text + b"\n")
            if isinstance(item, RECORDS):
                counts[counted_as(item)] += 1
            yield item
        raise self._cut_off(f"after line {number:,}")

    def _check_end(self, end: _End, counts: Counter[str]) -> None:
        for kind, count in end.counts.items():
            if counts[kind] != count:
                raise self._damaged(f"its count of {kind} is {counts[kind]:,}, not {count:,}")
        if end.sha256 != self._digest.hexdigest():
            raise self._damaged("its checksum does not match, so it was changed after it was made")

    def _unreadable(self, number: int, line: bytes, error: Exception) -> ConfigError:
        if not line.endswith(b"\n") and not self._source.read(1) and b"\r" not in line:
            return self._cut_off(f"within line {number:,}")
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)[:100]
        return self._damaged(f"line {number:,} cannot be read ({cause})")

    def _cut_off(self, where: str) -> ConfigError:
        return ConfigError(f"{self._name} is cut off {where}; use a whole backup")

    def _damaged(self, cause: str) -> ConfigError:
        return ConfigError(f"{self._name} is damaged: {cause}; use another copy of the backup")

    def _too_new(self, what: str, known: int) -> ConfigError:
        return ConfigError(
            f"{self._name} is from a newer release: it has {what}, and this release knows up to "
            f"{known}; upgrade onbeat"
        )
