"""Changes to the store that wait for the `atomic()` blocks of this thread to commit.

Each change is an `on_commit` hook on every database that has an open block, and the last of those
to commit makes it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from onbeat._core.errors import ConfigError
from onbeat.stores.transactional import DeferredWrite

_serials = count()


class OpenBlocks:
    """The open `atomic()` blocks of this thread, on any database. It is false if there are none."""

    def __init__(self) -> None:
        self.connections = [
            each for each in connections.all(initialized_only=True) if _may_roll_back(each)
        ]

    def __bool__(self) -> bool:
        return bool(self.connections)

    def add(self, change: DeferredWrite) -> None:
        """Have the change made once all the blocks have committed."""
        for connection in self.connections:
            connection.validate_no_broken_transaction()
            if not connection.settings_dict["AUTOCOMMIT"]:
                raise ConfigError(
                    f'DATABASES["{connection.alias}"] has AUTOCOMMIT off, so Django does not say '
                    "when this block commits; make the call after your commit"
                )
        hook = _CommitHook(change, len(self.connections))
        for connection in self.connections:
            # Django itself forgets the hooks of a savepoint that is rolled back.
            connection.on_commit(hook)
            hook.positions[connection.alias] = _move_before_user_hooks(connection.run_on_commit)
            for fact in change.facts:
                _hooks_by_fact(connection)[fact].append(hook)
            if _in_test_case(connection) and _commit_in_test not in connection.execute_wrappers:
                # First, because `execute_wrapper()` removes the last.
                connection.execute_wrappers.insert(0, _commit_in_test)

    def latest(self, fact: Hashable) -> DeferredWrite | None:
        """The newest change that sets this fact, and is neither made yet nor rolled back."""
        newest = [
            next(filter(self._is_pending, reversed(_hooks_by_fact(each).get(fact, ()))), None)
            for each in self.connections
        ]
        hook = max(filter(None, newest), key=lambda hook: hook.serial, default=None)
        return hook.change if hook else None

    def _is_pending(self, hook: "_CommitHook") -> bool:
        """Whether each database that has not yet committed the hook still has it."""
        holders = sum(
            _hook_at(each, hook.positions.get(each.alias, 0)) is hook for each in self.connections
        )
        return holders == hook.commits_left


class _CommitHook:
    """An `on_commit` hook, which makes its change when the last of its databases calls it."""

    def __init__(self, change: DeferredWrite, commits: int) -> None:
        self.change = change
        self.commits_left = commits
        self.serial = next(_serials)
        # Its position among each database's hooks, which holds until it is rolled back.
        self.positions: dict[str, int] = {}
        # A database's first hook keeps that database's index; see `_hooks_by_fact`.
        self.indexes: dict[str, defaultdict[Hashable, list[_CommitHook]]] = {}

    def __call__(self) -> None:
        self.commits_left -= 1
        if self.commits_left:
            return
        try:
            self.change.make()
        except Exception as error:
            error.add_note(
                "The atomic() block has committed, but this call to onbeat has failed, "
                "and those after it in the block have not been made."
            )
            raise


def _may_roll_back(connection: BaseDatabaseWrapper) -> bool:
    """Whether the application has a block open. A `TestCase`'s own blocks do not count."""
    if not _in_test_case(connection):
        return connection.in_atomic_block
    return any(
        block.savepoint and not _is_test_case_block(block) for block in connection.atomic_blocks
    )


def test_case_blocks(connection: BaseDatabaseWrapper) -> list[object]:
    """The open blocks that a `TestCase` will roll back, the outermost first."""
    return list(filter(_is_test_case_block, connection.atomic_blocks))


def _in_test_case(connection: BaseDatabaseWrapper) -> bool:
    return any(map(_is_test_case_block, connection.atomic_blocks))


def _is_test_case_block(block: Any) -> bool:
    return bool(block._from_testcase)


def _hook_at(connection: BaseDatabaseWrapper, position: int) -> _CommitHook | None:
    entries = connection.run_on_commit
    hook = entries[position][1] if position < len(entries) else None
    return hook if isinstance(hook, _CommitHook) else None


def _hooks_by_fact(connection: BaseDatabaseWrapper) -> defaultdict[Hashable, list[_CommitHook]]:
    """An index of the database's hooks, which spares each call a search of them all.

    The first hook keeps the index, so that it ends when the hooks do.
    """
    first = _hook_at(connection, 0)
    return (first.indexes if first else {}).setdefault(connection.alias, defaultdict(list))


def _move_before_user_hooks(entries: list[Any]) -> int:
    """Move the last hook, and return its position. A user's hook that raises drops those after."""
    position = len(entries) - 1
    while position and not isinstance(entries[position - 1][1], _CommitHook):
        position -= 1
    entries.insert(position, entries.pop())
    return position


def _commit_in_test(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    """Run the hooks as the application's outermost block ends, since a `TestCase` never commits."""
    result = execute(sql, params, many, context)
    connection = context["connection"]
    released = isinstance(sql, str) and sql.startswith("RELEASE SAVEPOINT")
    if released and _in_test_case(connection) and not _may_roll_back(connection):
        entries = connection.run_on_commit
        hooks = [entry[1] for entry in entries if isinstance(entry[1], _CommitHook)]
        connection.run_on_commit = entries[len(hooks) :]
        for hook in hooks:
            hook()
    return result
