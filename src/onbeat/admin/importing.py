"""Jobs that are defined in the store: importing files of them, and removing them.

An `ImportPlan` holds the jobs that were read. Comparing it with the catalog is pure, and gives all
the stored jobs afterwards. Those are written as one manifest, by compare-and-set, so an import is
atomic. The hard part, at the end of this file, is to tell which stored jobs a file replaces.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

from msgspec import structs

from onbeat._core.definitions import (
    Definition,
    JobControls,
    StoredDefinition,
    decode,
    encode,
    read_header,
)
from onbeat._core.errors import ConfigError, NotFound, Outdated, pluralize, short_repr
from onbeat._core.operations import Catalog, Envelope
from onbeat._core.secrets import listed_command
from onbeat._core.time import from_epoch
from onbeat._core.validation import checked_choice, checked_name, checked_switch
from onbeat._jobfiles import (
    Declaration,
    Finding,
    ParsedFile,
    Table,
    declaration,
    parse_crontab,
    parse_toml,
)
from onbeat._jobfiles.crontab import is_unnamed_entry
from onbeat._jobfiles.reading import MAX_FILE_BYTES, MAX_JOBS
from onbeat._jobfiles.stored import as_toml, clashes, encode_stored_job, exported
from onbeat._jobfiles.tables import flattened, listed_value, looks_secret, stored_declaration
from onbeat._policy.deploys import (
    StoredJob,
    is_stored,
    names_in_code,
    read_entry,
    stored_definition_of,
    stored_entries,
    stored_manifest,
)
from onbeat._policy.disabled_shards import disables_every_shard
from onbeat._policy.effective_definition import schedule_text
from onbeat._policy.schedule_state import ClearRequests, encode_messages
from onbeat._shared import catalog
from onbeat.admin.access import AdminContext
from onbeat.admin.controls import cancel_pending, check_version
from onbeat.admin.records import DifferenceRecord, ImportRecord
from onbeat.admin.views import declared_zone
from onbeat.triggers.schedule import schedule_from_data

FileKind: TypeAlias = Literal["toml", "crontab", "system-crontab"]
# The tables of the stored jobs, by the name of the file that they came from and then by their own.
_TablesBySource: TypeAlias = Mapping[str | None, Mapping[str, Table]]

# In the place of a file's name, for a table that was given by itself.
_ONE_TABLE = "the table"
_LONGEST_PATH = 4096
_MOST_MISTAKES_LISTED = 100
# An import that changes more jobs than this is one entry in the audit log, and not one for each.
_MOST_CHANGES_LOGGED = 20


class ImportSource(NamedTuple):
    """A file that is being imported."""

    reading: ParsedFile
    # What the store knows it by. A pipe or a text has no name unless it is given one.
    name: str | None = None
    # Whether the operator chose that name, so that there is no doubt about which file it is.
    is_named: bool = False

    @classmethod
    def named(cls, reading: ParsedFile, name: str) -> Self:
        """Return a source with the name that the operator gave it."""
        return cls(reading, checked_name(name, "source", _LONGEST_PATH), is_named=True)

    def takes_over(self, job: str) -> bool:
        """Whether a job that came from another file belongs to this one from now on."""
        if not self.name or (table := self.reading.tables.get(job)) is None:
            return False
        # A crontab keeps its jobs when their export is imported. Otherwise a later edit of the
        # crontab would leave the old line's job behind.
        return self.reading.is_crontab or not is_unnamed_entry(job, table)

    def is_imported_whole(self, incoming: Set[str]) -> bool:
        """Whether the file has no mistake, given the names of the jobs that are imported."""
        return not self.reading.mistakes and self.reading.tables.keys() <= incoming

    def refuse_empty(self) -> None:
        """Raise for an empty file, which is more likely an accident than a wish to remove jobs."""
        if self.reading.is_empty:
            raise ConfigError(
                f"{self.reading.source} is empty; to have its jobs removed, leave a comment in it"
            )


# What `Admin` calls. Its methods describe the functions that have no docstring.


def import_text(
    context: AdminContext,
    text: str,
    *,
    kind: FileKind,
    source: str | None,
    timezone: str | None,
    prune: bool,
    partial: bool,
    dry_run: bool,
) -> ImportRecord:
    checked_choice(kind, "kind", get_args(FileKind))
    if not isinstance(text, str):
        raise ConfigError(f"{short_repr(text)} is not text; give the content of the file")
    reading = _parse(text, kind, "the text", timezone)
    reading.refuse_unknown_zone(
        'give timezone= with the zone of the host that it comes from, such as "UTC"'
    )
    return import_sources(
        context,
        [ImportSource(reading) if source is None else ImportSource.named(reading, source)],
        prune=checked_switch(prune, "prune"),
        partial=checked_switch(partial, "partial"),
        dry_run=checked_switch(dry_run, "dry_run"),
    )


def import_sources(
    context: AdminContext,
    sources: Sequence[ImportSource],
    *,
    prune: bool = False,
    partial: bool = False,
    dry_run: bool = False,
) -> ImportRecord:
    """Import files that have been parsed, all in one atomic step."""
    plan = ImportPlan.from_sources(sources, prune=prune, partial=partial)
    if dry_run:
        return _compare(context, plan, context.store.catalog()).record
    # Before the store is opened, which may create it.
    plan.raise_for(plan.mistakes)
    return _apply(context, plan)


def put_job(
    context: AdminContext,
    job: str,
    table: Mapping[str, Any],
    create: bool,
    replacing: Mapping[str, Any] | None,
) -> ImportRecord:
    checked_switch(create, "create")
    reading = _parse(as_toml({checked_name(job, "job"): table}), "toml", _ONE_TABLE)
    plan = ImportPlan.from_sources([ImportSource(reading)], prune=False, partial=False)
    plan.raise_for(plan.mistakes)

    def check(current: Catalog) -> None:
        entry = stored_entries(current.manifests).get(job)
        if create and (entry or job in names_in_code(current.manifests) or _is_alias(context, job)):
            raise Outdated(f"there is a job {short_repr(job)} already; choose another name")
        if replacing is not None and not (entry and read_entry(entry).table == replacing):
            raise outdated_edit(job, is_removed=not entry)

    return _apply(context, plan, check)


def outdated_edit(job: str, *, is_removed: bool) -> Outdated:
    """Return the error for saving a stored job over what somebody else has done to it."""
    what = "removed" if is_removed else "changed"
    return Outdated(
        f"job {job!r} has been {what} since you began, so nothing was saved; look at it again"
    )


def _is_alias(context: AdminContext, name: str) -> bool:
    stored = _find_stored_definition(context, name)
    return bool(stored and stored.alias_of)


def remove_jobs(context: AdminContext, jobs: Collection[str], version: str | None) -> None:
    if version is not None and len(jobs) != 1:
        raise ConfigError("a version belongs to one job; remove that job by itself")
    stored = stored_tables(context)
    for job in jobs:
        if checked_name(job, "job") not in stored:
            near = get_close_matches(job, stored, n=1)
            remedy = f"did you mean {near[0]!r}?" if near else "`onbeat export` lists them"
            raise NotFound(f"there is no stored job {short_repr(job)}; {remedy}")

    def check(_: Catalog) -> None:
        for job in jobs if version is not None else ():
            if definition := _find_stored_definition(context, job):
                check_version(job, definition, version)

    _apply(context, ImportPlan({}, removing=jobs), check)


def stored_tables(context: AdminContext) -> dict[str, Table]:
    entries = stored_entries(context.store.catalog().manifests)
    # Not from the cache, because the caller may edit them.
    return {name: read_entry.__wrapped__(entry).table for name, entry in entries.items()}


def _parse(text: str, kind: FileKind, source: str, timezone: str | None = None) -> ParsedFile:
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB; split it up")
    try:
        text = text.encode().decode("utf-8-sig")
    except UnicodeError:
        raise ConfigError(f"{source} is not valid Unicode; save it as UTF-8") from None
    if kind == "toml":
        return parse_toml(text, source, timezone=timezone)
    return parse_crontab(text, source, system=kind == "system-crontab", timezone=timezone)


def _apply(
    context: AdminContext, plan: "ImportPlan", check: Callable[[Catalog], None] = lambda _: None
) -> ImportRecord:
    """Carry out the plan. `check` may raise to refuse the catalog that it would be applied to."""
    while True:
        current = context.store.catalog()
        check(current)
        entries, record, mistakes = _compare(context, plan, current)
        plan.raise_for(mistakes)
        if entries == stored_entries(current.manifests):
            return record
        old = list(filter(is_stored, current.manifests))
        new = stored_manifest(entries)
        retired = _retired_namesakes(context, entries, record)
        for name, stored in retired.items():
            # First, or a node could give the old job's runs to the new one.
            if read_header(stored.definition).stored not in (
                None,
                read_entry(entries[name]).version,
            ):
                context.store.append_messages([Envelope(name, encode_messages([ClearRequests()]))])
                cancel_pending(context, name, "its job was removed, and another has its name")
        fresh = dict.fromkeys(retired, JobControls())
        if catalog.update_catalog(context.store, current, add=new, dropped=old, chosen=fresh):
            _log_import(context, record)
            return record


def _compare(context: AdminContext, plan: "ImportPlan", current: Catalog) -> "_Comparison":
    """Compare the plan with the catalog, and with what operators have decided about its jobs."""
    entries, record, _ = comparison = plan.compare(current)
    refused = {}
    for name in (job.name for job in record.jobs if job.change == "changed"):
        definition = read_entry(entries[name]).definition
        old = read_header(definition).placement and _find_stored_definition(context, name)
        if old and disables_every_shard(old, structs.replace(old, definition=definition)):
            refused[name] = "that would leave it with only disabled shards; enable one first"
    if refused:
        comparison = plan.without(refused, "shards").compare(current)
    comparison.record.warnings.extend(
        f"job {name!r} starts afresh, without the pause and overrides that it had before"
        for name, old in _retired_namesakes(context, comparison.entries, comparison.record).items()
        if old.controls != JobControls()
    )
    return comparison


def _retired_namesakes(
    context: AdminContext, entries: Mapping[str, str], record: ImportRecord
) -> dict[str, StoredDefinition]:
    """Return the retired jobs whose names the import gives to new ones."""
    added = [job.name for job in record.jobs if job.change == "added"]
    states = context.job_index().states if added else {}
    return {
        name: stored
        for name in added
        if states.get(name) == "retired"
        # A job that is renamed to it is not new, and keeps its own controls.
        and all(
            states.get(old, "retired") == "retired" for old in read_entry(entries[name]).aliases
        )
        and (stored := _find_stored_definition(context, name))
    }


def _find_stored_definition(context: AdminContext, name: str) -> StoredDefinition | None:
    found = context.store.schedules(name, "", 1)
    return stored_definition_of(found[0]) if found and not found[0].key else None


def _log_import(context: AdminContext, record: ImportRecord) -> None:
    audit = context.audit_stamp()
    changed = [job for job in record.jobs if job.change != "unchanged"]
    if len(changed) > _MOST_CHANGES_LOGGED:
        context.log_change(audit, "import", context.handle.namespace, record.summary)
        return
    for job in changed:
        if job.change == "removed":
            context.log_change(audit, "remove", job.name)
        elif job.change == "changed" and job.keys:
            # Without the values, which may be secrets that the next import takes back.
            context.log_change(audit, "import", job.name, f"changed {', '.join(job.keys)}")
        else:
            context.log_change(audit, "import", job.name, job.change)


# What an import would make of the stored jobs


class _Remark(NamedTuple):
    """A warning or a mistake, with the file that it is about."""

    source: str
    finding: Finding

    def __str__(self) -> str:
        if self.source != _ONE_TABLE:
            return f"{self.source}: {self.finding}"
        # The editor goes by this key, to put the text beside its field.
        key, text = self.finding.key, self.finding.text
        return f"{key}: {text}" if key else text


class _IncomingJob(NamedTuple):
    """A job that was read without a mistake, and where it was found."""

    job: Declaration
    # Its encoded `StoredJob`, as the manifest will hold it.
    entry: str
    source: ImportSource
    line: int | None

    def message(self, text: str, key: str | None = None) -> _Remark:
        """Return a warning or a mistake, with the job's file, line and name."""
        return _Remark(self.source.reading.source, Finding(text, self.job.name, key, self.line))

    def entry_replacing(self, before: str | None) -> str:
        """Return the entry to store. An edit from no file leaves the job with its old file."""
        source = read_entry(before).source if before else None
        if source is None or self.source.takes_over(self.job.name):
            source = self.source.name
        return encode(structs.replace(read_entry(self.entry), source=source))


class _Comparison(NamedTuple):
    # The entries of all the stored jobs after the import.
    entries: dict[str, str]
    record: ImportRecord
    mistakes: list[_Remark]


@dataclass
class ImportPlan:
    """The jobs to store and to remove, before they are compared with the catalog."""

    incoming: dict[str, _IncomingJob]
    removing: Collection[str] = ()
    sources: Sequence[ImportSource] = ()
    prune: bool = False
    partial: bool = False
    warnings: list[_Remark] = field(default_factory=list)
    mistakes: list[_Remark] = field(default_factory=list)

    @classmethod
    def from_sources(cls, sources: Sequence[ImportSource], *, prune: bool, partial: bool) -> Self:
        """Check each job of these files by itself, and gather the mistakes and warnings."""
        if prune and partial:
            raise ConfigError(
                "a partial import cannot prune, as it would remove each job that has a mistake"
            )
        plan = cls({}, sources=sources, prune=prune, partial=partial)
        for source in sources:
            if prune:
                source.refuse_empty()
            plan._add_source(source)
        return plan

    def compare(self, current: Catalog) -> _Comparison:
        """Work out the stored jobs after the import, and how they differ from the present ones."""
        before, incoming = stored_entries(current.manifests), self.incoming
        removed, warnings = self._removed_from(before)
        others = {
            name: entry
            for name, entry in before.items()
            if name not in removed and name not in incoming
        }
        if incoming and (refused := _clashes_with_stored(others, incoming)):
            return self.without(refused).compare(current)

        after = dict(others)
        for name, each in incoming.items():
            after[name] = each.entry_replacing(before.get(name))
        if incoming:
            _check_size(after)
        differences = [
            _difference(name, before.get(name), after.get(name), current.now)
            for name in [*incoming, *(name for name in before if name in removed)]
        ]
        record = ImportRecord(
            jobs=differences,
            others=list(others),
            warnings=[
                *map(str, self.warnings),
                *warnings,
                *map(str, self._dependency_warnings(after, current)),
            ],
            mistakes=list(map(str, self.mistakes)),
        )
        return _Comparison(after, record, self.mistakes)

    def raise_for(self, mistakes: list[_Remark]) -> None:
        """Raise `ConfigError` with any mistakes as its notes, unless the import may be partial."""
        if mistakes and not self.partial:
            verb = "saved" if mistakes[0].source == _ONE_TABLE else "imported"
            error = ConfigError(f"nothing was {verb}, for {pluralize(len(mistakes), 'mistake')}")
            for each in mistakes[:_MOST_MISTAKES_LISTED]:
                error.add_note(str(each))
            raise error

    def _removed_from(self, before: Mapping[str, str]) -> tuple[set[str], list[str]]:
        """Return the names that the import removes, and warnings."""
        removed = set(before if self.prune else ()) | set(self.removing)
        # A stored job that another now has as an alias has been renamed.
        for each in self.incoming.values():
            removed.update(each.job.definition.aliases)
        removed -= self.incoming.keys()
        stored = {name: read_entry(entry) for name, entry in before.items() if name not in removed}
        outdated, warnings = _replaced_jobs(self.sources, stored, self.incoming.keys())
        return removed | outdated, warnings

    def without(self, refused: Mapping[str, str], key: str | None = None) -> Self:
        """Return a plan in which these jobs, each with a reason, have become mistakes."""
        rest = {name: each for name, each in self.incoming.items() if name not in refused}
        mistakes = [self.incoming[name].message(reason, key) for name, reason in refused.items()]
        return replace(self, incoming=rest, prune=False, mistakes=self.mistakes + mistakes)

    def _add_source(self, file: ImportSource) -> None:
        reading, source = file.reading, file.reading.source
        self.warnings += [_Remark(source, each) for each in reading.warnings]
        self.mistakes += [_Remark(source, each) for each in reading.mistakes]
        if reading.node:
            self.warnings.append(
                _Remark(source, Finding("[node] is not imported; each node has its own"))
            )
        for name, table in reading.tables.items():
            line = reading.lines.get(name)
            try:
                if name in self.incoming:
                    other = self.incoming[name].source.reading.source
                    raise ConfigError(f"{other} has it too; rename one")
                job = declaration(name, table)
                self.incoming[name] = each = _IncomingJob(
                    job, encode_stored_job(job, table), file, line
                )
            except ConfigError as error:
                self.mistakes.append(_Remark(source, Finding(str(error), name, line=line)))
                continue
            if keys := [key for key, value in flattened(table) if looks_secret(key, value)]:
                remedy = "leave it out here" if reading.is_crontab else "write ${NAME} in its place"
                self.warnings.append(
                    each.message(
                        f"what looks like a secret in {', '.join(keys)} is stored as plain text; "
                        f"set it on the nodes, and {remedy}"
                    )
                )

    def _dependency_warnings(self, after: Mapping[str, str], current: Catalog) -> Iterator[_Remark]:
        """Warn of jobs that will not run yet: a node has their name, or they have no upstream."""
        in_code = names_in_code(current.manifests)
        aliases = (alias for entry in after.values() for alias in read_entry(entry).aliases)
        known = {*in_code, *after, *aliases}
        for name, each in self.incoming.items():
            definition = each.job.definition
            if taken := sorted(in_code & {name, *definition.aliases}):
                yield each.message(
                    f"it waits until no node declares {taken[0]!r} in code or a file"
                )
            for upstream in definition.upstreams:
                if upstream not in known:
                    yield each.message(f"it runs after {upstream!r}, and there is no such job")
            if (task := definition.on_failure) and task not in in_code:
                yield each.message(f"its on_failure is {task!r}, and no node declares such a task")


def _clashes_with_stored(
    others: Mapping[str, str], incoming: Mapping[str, _IncomingJob]
) -> dict[str, str]:
    """Return the incoming jobs that cannot stand beside the others, each with the reason."""
    jobs = []
    for name, entry in others.items():
        # A broken stored job is no reason to refuse another.
        with suppress(ConfigError):
            jobs.append(stored_declaration(name, read_entry(entry).table))
    found = clashes([*jobs, *(each.job for each in incoming.values())])
    return {name: why for name, why in found.items() if name in incoming}


def _check_size(entries: Mapping[str, str]) -> None:
    """Refuse to store more than one file may hold, so that an export can always be imported."""
    tables = {name: read_entry(entry).table for name, entry in entries.items()}
    if len(tables) > MAX_JOBS or len(exported(tables).encode()) > MAX_FILE_BYTES:
        raise ConfigError(
            f"a namespace stores up to {MAX_JOBS:,} jobs and {MAX_FILE_BYTES >> 20} MiB of them; "
            "remove some, or use another namespace"
        )


def _difference(name: str, before: str | None, after: str | None, now: int) -> DifferenceRecord:
    """Describe the step from one entry of a job to another. Either may be missing."""
    old = dict(flattened(read_entry(before).table)) if before else {}
    new = dict(flattened(read_entry(after).table)) if after else {}
    details: dict[str, Any] = {}
    with suppress(ConfigError):
        definition = decode(read_entry(after or before or "").definition, Definition)
        schedule = schedule_from_data(definition.schedule)
        window = schedule.next_after(now) if after else None
        details = {
            "schedule": schedule_text(definition),
            "timezone": declared_zone(definition),
            "next": None if window is None else from_epoch(window),
            "command": definition.command and listed_command(definition.command),
        }
    return DifferenceRecord(
        name=name,
        change=_change(before, after),
        keys={
            key: (_listed(key, old.get(key)), _listed(key, new.get(key)))
            for key in sorted(old.keys() | new.keys())
            if encode(old.get(key)) != encode(new.get(key))
        },
        **details,
    )


def _change(
    before: str | None, after: str | None
) -> Literal["added", "changed", "removed", "unchanged"]:
    if after is None:
        return "removed"
    if before is None:
        return "added"
    return "unchanged" if _without_source(before) == _without_source(after) else "changed"


def _without_source(entry: str) -> str:
    return encode(structs.replace(read_entry(entry), source=None))


def _listed(key: str, value: object) -> str | None:
    return None if value is None else listed_value(key, value)


# Which stored jobs a file replaces


def _replaced_jobs(
    sources: Sequence[ImportSource], stored: Mapping[str, StoredJob], incoming: Set[str]
) -> tuple[set[str], list[str]]:
    """Return the stored jobs that their files no longer have, and warnings.

    `incoming` has the names of the jobs that are imported, which are those without a mistake.
    """
    by_source: defaultdict[str | None, dict[str, Table]] = defaultdict(dict)
    for name, job in stored.items():
        by_source[job.source][name] = job.table
    names = {source.name for source in sources if source.name}
    others = {name: jobs for name, jobs in by_source.items() if name not in names}
    # A job that is in one of the files stays, even if it has a mistake there.
    present = {name for source in sources for name in source.reading.tables}
    present |= {each.job for source in sources for each in source.reading.mistakes if each.job}

    warnings: list[str] = []
    for source in sources:
        is_known = source.is_named or (source.name and source.name in by_source)
        if not is_known:
            warnings += _check_other_versions(source, others, stored, incoming)
        warnings += _check_takeovers(source, others, incoming)

    gone: set[str] = set()
    for name in sorted(names):
        files = [source for source in sources if source.name == name]
        left = {job: table for job, table in by_source[name].items() if job not in present}
        if not left:
            continue
        for file in files:
            file.refuse_empty()
        if all(file.is_imported_whole(incoming) for file in files):
            gone |= left.keys()
            continue
        # Any of the others may be the last good version of a job that now has a mistake.
        gone |= _renamed_jobs(files, left, incoming - stored.keys())
        if kept := sorted(left.keys() - gone):
            warnings.append(
                f"{files[0].reading.source}: until it has no mistake, the store keeps "
                f"{pluralize(len(kept), 'job')} from its last import, such as {kept[0]!r}"
            )
    return gone, warnings


def _check_other_versions(
    source: ImportSource,
    others: _TablesBySource,
    stored: Mapping[str, StoredJob],
    incoming: Set[str],
) -> Iterator[str]:
    """Warn or raise if a file that is new to the store may be one that it knows by another name.

    It never guesses. One wrong guess would schedule both versions of a job, and the other would
    remove jobs.
    """
    reading = source.reading
    added = {_action_of(table) for name, table in reading.tables.items() if name not in stored}
    for other, jobs in others.items():
        # The candidates are a crontab that was imported with no name, and files of the same name.
        if other is None and reading.is_crontab and added:
            jobs = {name: table for name, table in jobs.items() if is_unnamed_entry(name, table)}
        elif not _have_same_file_name(other, source.name):
            continue
        if not (left := [name for name in jobs if name not in incoming]):
            continue
        same_action = [name for name in left if _action_of(jobs[name]) in added]
        job = (same_action or left)[0]
        if same_action or not reading.tables.keys().isdisjoint(jobs):
            origin = other or "a crontab of no name"
            remedy = f"give --source {other}" if other else "remove that job first"
            raise ConfigError(
                f"{reading.source} may be a new version of {origin}, from which the store has the "
                f"job {job!r}; if so, {remedy}, and if not, give it a name of its own with "
                "--source NAME (in Python, source=)"
            )
        if other:
            yield (
                f"{reading.source}: it is not taken for a new version of {other}, whose jobs "
                f"stay; if it is one, import it again with --source {other}"
            )
        else:
            yield (
                f"{reading.source}: it is not taken for a new version of a crontab of no name, "
                f"whose jobs stay; if it is one, remove them, such as {job!r}"
            )


def _have_same_file_name(path: str | None, other: str | None) -> bool:
    return bool(path and other and PurePath(path).name == PurePath(other).name)


def _check_takeovers(
    source: ImportSource, others: _TablesBySource, incoming: Set[str]
) -> Iterator[str]:
    """Warn of jobs that came from another file, and will belong to this one."""
    for other, jobs in others.items():
        taken = [name for name in jobs if name in incoming and source.takes_over(name)]
        if other and taken:
            _refuse_shared_entry(source, other, taken)
            yield (
                f"{source.reading.source}: it takes over {pluralize(len(taken), 'job')} from "
                f"{other}, such as {taken[0]!r}"
            )


def _refuse_shared_entry(source: ImportSource, other: str, names: Sequence[str]) -> None:
    """Raise if two crontabs have the same line.

    The two would be one job, which would go when either crontab dropped its line.
    """
    tables = source.reading.tables
    job = next((name for name in names if is_unnamed_entry(name, tables[name])), None)
    if job and not other.endswith(".toml"):
        raise ConfigError(
            f"{source.reading.source} has the same entry as {other}, the job {job!r}; if it is a "
            f"new version of that file, give --source {other}; if the entry has moved, import "
            "that file first; and if both are to run, put `# onbeat: name=NAME` above this one"
        )


def _renamed_jobs(
    files: Sequence[ImportSource], left: Mapping[str, Table], added: Set[str]
) -> set[str]:
    """Return the jobs in `left` that plainly have a new version, with the same action."""
    tables = {name: table for file in files for name, table in file.reading.tables.items()}
    by_action = defaultdict(list)
    for name, table in left.items():
        by_action[_action_of(table)].append(name)
    candidates = (by_action[_action_of(table)] for name, table in tables.items() if name in added)
    return {names[0] for names in candidates if len(names) == 1}


def _action_of(table: Table) -> str:
    """Return what a job does, its command or its HTTP request, as text that can be compared."""
    return encode([table.get("command"), table.get("http")])
