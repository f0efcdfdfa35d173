"""The methods of `Scheduler` and `Jobs` that declare jobs and tasks."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar, Unpack, cast, overload
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.actions import Action, Command, Http
from onbeat._core.definitions import After, Definition
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import Duration
from onbeat._core.validation import checked_name
from onbeat._declarations.options import (
    CommandJobOptions,
    CommonOptions,
    DataflowOptions,
    HttpJobOptions,
    JobOptions,
    ShorthandOptions,
    TaskDeclarationOptions,
    checked_after,
    hooks_of,
    job_definition,
    name_of,
    split_action,
    split_dataflow,
    split_trigger,
    task_definition,
)
from onbeat._declarations.registry import BuiltJob, DeclarationSettings, Registry
from onbeat._runner.actions import action_handler
from onbeat._runner.arguments import Codec
from onbeat._runner.dataflow.workers import dataflow_handler
from onbeat._runner.function import (
    Handler,
    body_of,
    function_handler,
    pool_of,
    with_hooks,
    with_strategy,
)
from onbeat._runner.retry_rules import RetryRules
from onbeat.locks.guards import without_locks
from onbeat.tasks import Task
from onbeat.tasks.enqueueing import TaskOwner, partition_function
from onbeat.tasks.task import TaskDecorator
from onbeat.triggers import Cron, Every, Trigger
from onbeat.triggers.cron.fields import CronDialect
from onbeat.triggers.every import EveryMode
from onbeat.triggers.schedule import Schedule, schedule_of

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class JobDecorators(TaskOwner):
    """What `Scheduler` and `Jobs` have in common: the methods that declare jobs and tasks."""

    _prefix = ""
    _registry: Registry

    def job(
        self, *triggers: Trigger | Sequence[Trigger], **options: Unpack[JobOptions]
    ) -> Callable[[F], F]:
        """Declare the decorated function as a job, which runs once in the cluster for each window.

        A window is an instant at which a trigger fires. The function may be plain or a coroutine
        function. It is called with no arguments, and the decorator returns it unchanged.

        >>> from datetime import UTC, datetime
        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> from onbeat.triggers import Cron
        >>> app = Scheduler("memory://")
        >>> @app.job(Cron("0 2 * * *"), retries=3)
        ... def extract() -> None:
        ...     print("extracted")
        >>> @app.job(after=extract)
        ... def load() -> None:
        ...     print("loaded")
        >>> with Harness(app, start=datetime(2030, 1, 7, tzinfo=UTC)) as cluster:
        ...     cluster.advance("3h")
        extracted
        loaded

        A decorated function, a partial or an object with `__call__` works too. One that returns a
        generator fails, because its body has not run, and `sys.exit(0)` counts as success. A job
        that is declared after the start is picked up at the next heartbeat.

        Args:
            *triggers: Triggers from `onbeat.triggers`, or lists of them. With none, only `after` or
                an operator starts the job.
            name: Identifies the job in the store. The default is the function's name.
            aliases: The job's old names, so that renaming it loses nothing.
            group: Shown in listings. A group can be paused as one.
            description: Shown in listings.
            missed: Which late windows run, as after downtime. With "latest", the default, the
                newest does. With "skip", it does only within `grace`. With "all", each does. They
                then take turns, unless `overlap="allow"`, and none is skipped for overlap.
            grace: How late a window may start under `missed="skip"`. The default is 60 s. Waiting
                for a free worker counts, but waiting under `overlap="queue"` does not.
            overlap: What a window does while the last run is unfinished: "skip" (the default),
                "queue" to wait for that run, or "allow" to start beside it. After a crash or an
                outage, the unfinished run may be only a leftover. So a window that came due while
                no node was working, or before a dead node was reaped, waits for that run until a
                later window is due.
            jitter: Start each window up to this much later, but before the next. The offset comes
                from the job's name, and so stays the same. `current_run().due` does not move.
                `grace`, `overlap`, pauses and lateness go by the later time. The offset is at most
                nine tenths of the time until the next window.
            failover: Whether a run starts again, without using a retry, if its node dies or stops.
                The default is False, because repeating half of the work might do harm. The
                declaration on the node that was running it decides.
            retries: Further attempts after an exception, a timeout, or an interruption without
                `failover`. The default is 0.
            backoff: The wait before a retry: a duration, a list whose last entry repeats, or a
                function of the attempt's number and its exception. By default it doubles from 1 s
                to 1 h, less up to half at random. The default also stands in if the function fails,
                or the run was interrupted.
            retry_on: An exception class, or a tuple of them. Nothing else is retried. A timeout
                counts as `TimeoutError`. The crash of an isolated handler counts as `RunFailed`. An
                exception group is retried only if each of its exceptions would be. `failover` still
                repeats an interrupted run.
            fail_on: Exceptions that are never retried, even if `retry_on` covers them.
            on_failure: A task, or its name. It is enqueued with the id of each run that fails for
                good or is lost, in the same write, so that no crash comes between the two. That
                includes shards and hooks, and a run that fails again after an operator's retry. The
                task may have an `on_failure` of its own, but a cycle is refused and a chain ends
                after ten. `Admin.run` raises `ConfigError` if the failed run is no longer stored.
            timeout: How long an attempt may last before it is told to stop. A plain function stops
                only if it checks `current_run()`, or is isolated.
            warn_after: How long an attempt may last before a warning and the event `RunSlow`.
            expect_success_every: Alert when no run has succeeded for this long.
            isolate: Run each attempt in a child process, which can be killed. The node holds the
                job's `lock` and runs its middleware, so `assert_locked()` raises in the child.
                Whatever the handler leaves running is killed, and `atexit` hooks do not run. On
                Linux the child dies with its node. It ignores SIGTERM, so that the run keeps its
                grace under systemd; `KillMode=mixed` also spares the programs that it starts.
            keep_logs: Keep the last 8,192 characters of what each run logs, as its output.
            priority: Higher goes first, among due runs. The default is 0.
            concurrency: The most runs of this job at once in the whole cluster.
            lock: A lock from `app.lock(...)` to hold while running. A window that finds it held
                elsewhere is skipped.
            after: Another job, by name or function. Each of its successes starts this one. With a
                list of jobs, a window runs once they have all succeeded for the same `due`. The
                job's own `missed`, `overlap` and pause apply. It follows only windows that fire
                after its deploy, and one that its own trigger also has runs once. It remembers its
                latest 1,000 windows that wait for an upstream, and skips older ones. Cycles, tasks,
                and upstreams that can never share a window are refused.
            shards: Split each window into several runs: a count, a list with a parameter for each,
                or "per-node". It cannot be combined with `lock`. Per-node shards are numbered in
                order of the nodes' names, and their `overlap` and `state` follow the name. During a
                deploy that adds shards or a hook, nodes with the older code take none of those
                runs. After a rollback of it, windows that fire within `retire_after` have their
                shards skipped and go without the hook. An operator can retry a shard only while it
                has no other unfinished run and the job's shards are unchanged.
            strategy: Which node gets which shard: "balanced" (the default), "average", "rotate" or
                a function. With "average", eight shards on three nodes are 0, 1, 6; 2, 3, 7; and 4,
                5. A function takes the job, the shards and the nodes, each a `Candidate` with
                `name`, `labels` and `capacity`, and returns a node for each shard. It is asked
                again only when those change, and must be quick. If it fails, "average" stands in. A
                job without shards, `weight` or `strategy` has no fixed node.
            weight: The load of one shard, against each node's `capacity`. The default is 1.
            prefer: The labels or names of the nodes that should run it, if they can. Write
                `{"zone": "a", "disk": ["ssd", "nvme"]}` or `["web-1", "web-2"]`. A node matches if
                it has one of the values of every label, and the label "node" matches its name.
            require: The labels or names of the only nodes that may run it.
            before_window: A function to run once for each window, before its shards. An operator
                cannot retry it, and repeats the whole window with `run_now` or `backfill` instead.
            after_window: A function to run once for each window, after its shards. A downstream job
                waits for it. It does not follow an operator's retry of a shard.

        Raises:
            ConfigError: An option is unknown or wrong, or the others leave it without effect; the
                triggers never fire; or another job has the name. `backoff`, `retry_on` and
                `fail_on` need `retries`, and `grace` needs `missed="skip"`. `jitter` needs windows
                at fixed times. `concurrency` above 1 needs `overlap="allow"`, `shards` or a hook.
                On an interval, `missed="all"` needs `mode="grid"` or `after`. `strategy` and
                `weight` need shards that are not "per-node", and `weight` also needs the strategy
                "balanced" or "average".
        """
        return self._job_decorator(_flattened(triggers), options, _function_handler)

    def cron(
        self,
        expression: str,
        *,
        timezone: str | ZoneInfo | None = None,
        dialect: CronDialect | None = None,
        **options: Unpack[ShorthandOptions],
    ) -> Callable[[F], F]:
        """Declare the decorated function as a job that fires as a cron expression says.

        >>> from datetime import UTC, datetime
        >>> from onbeat import Scheduler, current_run
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.cron("0 8 * * MON,WED", timezone="Europe/Berlin")
        ... def send_report() -> None:
        ...     print(current_run().due)
        >>> with Harness(app, start=datetime(2030, 1, 7, tzinfo=UTC), nodes=3) as cluster:
        ...     cluster.advance("3d")
        2030-01-07 07:00:00+00:00
        2030-01-09 07:00:00+00:00

        Args:
            expression: A cron expression, or a macro such as "@daily", as for `Cron`.
            timezone: The zone that it is read in. The default is the scheduler's.
            dialect: "unix", "spring", "quartz", "celery" or "aws". The first three are detected.
            **options: Those of `job`, and the trigger's `start`, `end`, `times` and `exclude`.

        Raises:
            ConfigError: The expression is wrong or never fires, or as for `job`.
        """
        limits, job_options = split_trigger(options)
        return self.job(
            Cron(expression, dialect=dialect, timezone=timezone, **limits), **job_options
        )

    def every(
        self, interval: Duration, *, mode: EveryMode = "grid", **options: Unpack[ShorthandOptions]
    ) -> Callable[[F], F]:
        """Declare the decorated function as a job that fires at an interval.

        >>> from datetime import UTC, datetime
        >>> from onbeat import Scheduler, current_run
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.every("15m")
        ... def sync_stock() -> None:
        ...     print(current_run().due.time())
        >>> with Harness(app, start=datetime(2030, 1, 7, 9, 5, tzinfo=UTC)) as cluster:
        ...     cluster.advance("30m")
        09:15:00
        09:30:00

        Args:
            interval: A `timedelta`, a number of seconds, or text such as "500ms" or "1h30m".
            mode: With "grid", windows are evenly spaced, whenever the nodes start and however long
                the runs take. With "after-start" or "after-finish", the next run is `interval`
                after the last one started or finished.
            **options: Those of `job`, and the trigger's `start`, `end`, `times` and `exclude`.

        Raises:
            ConfigError: The interval or the mode is wrong, or as for `job`.
        """
        limits, job_options = split_trigger(options)
        return self.job(Every(interval, mode=mode, **limits), **job_options)

    def dataflow(
        self,
        *triggers: Trigger | Sequence[Trigger],
        fetch: Callable[..., Iterable[Any] | Awaitable[Iterable[Any] | None] | None],
        **options: Unpack[DataflowOptions],
    ) -> Callable[[F], F]:
        """Declare a job that fetches pending items, and gives them to the function in batches.

        The function must keep its items out of later fetches, or raise. An item that comes back
        unchanged counts as failed.

        >>> from datetime import UTC, datetime
        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> from onbeat.triggers import Cron
        >>> app = Scheduler("memory://")
        >>> unsent = {1, 2, 3}
        >>> @app.dataflow(Cron("0 2 * * *"), fetch=lambda limit: sorted(unsent)[:limit], batch=2)
        ... def send_invoices(invoices: list[int]) -> None:
        ...     print("sending", invoices)
        ...     unsent.difference_update(invoices)
        >>> with Harness(app, start=datetime(2030, 1, 7, tzinfo=UTC)) as cluster:
        ...     cluster.advance("3h")
        sending [1, 2]
        sending [3]

        Either function may be a coroutine function, and `current_run()` works in both, except for
        `transaction()`. An exception in `fetch`, or `FailForGood` or `RetryLater` from either, ends
        the attempt. `retry_on` and `fail_on` go by the function's last exception.

        An item that fails alone is passed over for the rest of the attempt. One that comes back
        with other values, as an item with several steps does, is handled up to ten times in a row.
        Failed items can hold up the rest if `fetch` ignores `limit`, if they exceed `max_failures`,
        or with `mode="once"`, so have `fetch` put them last in those cases.

        When a node is drained, another carries on with the run and adds to its counts, in which the
        earlier failures stay. A per-node run is skipped instead.

        Args:
            *triggers: As for `job`.
            fetch: Returns pending items, and should only read. It may take any of `shard`,
                `shards`, `parameter`, `limit` and `run`, by name.
            batch: The most items in one call, by default 100. With None, the function gets one
                item and not a list.
            threads: How many calls a run makes at once. The default is 1.
            limit: How many items to fetch. The default is a batch for each thread. `fetch` is asked
                for more when some items will be passed over, because they are in hand or have
                failed.
            mode: "until-empty" (the default), "once" for a single fetch, or "continuous". A
                continuous run polls until the next window, so a gap in the schedule makes it
                longer. Its `overlap` is "queue", and `failover` is on by default.
            idle: The sleep after a fetch with nothing new, by default 1 s. It needs
                `mode="continuous"` or `prefetch`.
            between: The permitted hours, such as `("22:00", "06:00")`. A run ends when they do, and
                is skipped outside them. A continuous one waits for them, if they open before the
                next window.
            timezone: The zone of `between`. The default is the trigger's, else the scheduler's.
            prefetch: Fetch while items are being handled. It needs `key`. It is refused with
                `mode="once"`.
            key: A function from an item to what identifies it. By default that is the item's `id`,
                or else its value.
            max_failures: The attempt fails once this many calls have raised or items have come
                back. The default is 1,000.
            **options: Those of `job`, which apply to the run as a whole.

        Raises:
            ConfigError: As for `job`; `timezone` is given without `between`; `prefetch` is given
                with `mode="once"`; or a continuous job has `jitter`.
        """
        flat = _flattened(triggers)
        own_zone = next(filter(None, (getattr(each, "timezone", None) for each in flat)), None)
        settings, job_options = split_dataflow(options, own_zone or "UTC")

        def make_handler(function: Callable[..., Any], name: str, timezone: str) -> Handler:
            in_zone, _ = split_dataflow(options, own_zone or timezone)
            return dataflow_handler(function, name, fetch=fetch, settings=in_zone)

        return self._job_decorator(
            flat, job_options, make_handler, continuous=settings.mode == "continuous"
        )

    def command(  # type: ignore[misc]  # `name` is a job option too.
        self,
        name: str,
        command: str | Sequence[str],
        *triggers: Trigger | Sequence[Trigger],
        **options: Unpack[CommandJobOptions],
    ) -> None:
        """Declare a job that runs a command. Exit status 0 is success.

        Each run takes one of the node's `workers`. The history keeps the end of the latest
        attempt's standard output and error, which do not go to the node's log.

        The run's details are in variables, and are never put into the command's text: `ONBEAT_JOB`,
        `ONBEAT_RUN_ID` (the same on every attempt), `ONBEAT_DUE` (such as
        "2026-03-01T02:30:00+00:00"), `ONBEAT_ATTEMPT` (from 1), `ONBEAT_SHARD` (from 0),
        `ONBEAT_SHARDS`, and `ONBEAT_PARAMETER` (text as it is, anything else as JSON). JSON that
        the command writes to the path in `ONBEAT_RESULT_FILE` becomes the run's result. Anything
        else there is dropped with a warning.

        A command that runs as another user than the node's gets none of the node's variables. As in
        cron, it starts with that user's `HOME`, `USER` and `LOGNAME`, with `SHELL=/bin/sh` and with
        `PATH=/usr/bin:/bin`. Pass on what it needs, as in `env={"PATH": "${PATH}"}`.

        Under `pipefail`, a stage that `head` cuts off counts as failed, with status 141. A script
        that the command calls needs its own `set -o pipefail`. If /bin/sh has no such option, text
        with a `|` runs in bash, and fails on a node without bash. A `shell` that is bash, zsh, ksh,
        ash or yash is given `-o pipefail`, and for a pipeline one named sh or dash stands for
        /bin/sh. Any other program is called as it is.

        The run also waits for background work, but its status is the command's own. End the text
        with `wait $!` to use that of the background work. Outside Linux, only the command's own
        process group is waited for and signalled. On Linux, a node that is killed takes its
        commands with it, and their output is lost. It can miss a command that it was just starting,
        or a process group that is under a quarter of a second old.

        >>> from onbeat import Scheduler
        >>> from onbeat.triggers import Cron
        >>> app = Scheduler("memory://")
        >>> app.command("backup", "pg_dump shop > shop.sql", Cron("@daily"), timeout="1h")

        Args:
            name: The job's name.
            command: Text, which runs in a shell, or a list of words, which runs without one.
            *triggers: As for `job`.
            cwd: The working directory. The default is the node's.
            env: Variables to add to the node's.
            stdin: Text for the standard input.
            shell: The program that is called with `-c` and the text. The default is "/bin/sh".
            pipefail: Whether a pipeline fails if any of its stages does. The default is True.
            user: Run as this user. The node must be root or that user.
            sharding_context: Append ElasticJob's JSON as a last argument.
            **options: Those of `job`.

        Raises:
            ConfigError: The command is wrong, or as for `job`.
        """
        action_options, job_options = split_action(options, CommandJobOptions)
        self._declare_action(
            name, Command.checked(command, **action_options), _flattened(triggers), job_options
        )

    def http(  # type: ignore[misc]
        self,
        name: str,
        url: str,
        *triggers: Trigger | Sequence[Trigger],
        **options: Unpack[HttpJobOptions],
    ) -> None:
        """Declare a job that calls a URL. It needs the extra `onbeat[http]`.

        Each request has the headers `Onbeat-Job`, `Onbeat-Run-Id`, `Onbeat-Due`, `Onbeat-Attempt`,
        `Onbeat-Shard`, `Onbeat-Shards` and `Onbeat-Parameter`. They hold what a `command` gets in
        its variables, percent-encoded where that has spaces, `%` or more than ASCII. The history
        keeps the status and the start of the reply.

        If a reply that is not accepted has a `Retry-After` header, the next attempt waits that
        long, up to a day, or for the job's `backoff` if that is longer. It still uses one of the
        job's `retries`.

        With `redirects`, a 301, 307 or 308 sends the request again with its method and body, and a
        303 is followed with a GET. A 302 is followed only for a GET or HEAD, because servers use it
        for a move, for a login page and after serving a form. Another host or port is not sent your
        `headers`, and a redirect that would send it the `body` fails.

        The node's `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY`, `NO_PROXY` and `SSL_CERT_FILE` apply.
        `NO_PROXY` lists, with commas, what goes direct: "shop.internal" is that host and those
        under it, on any port unless one is given; ".internal" is only the hosts under it; an
        address or a network such as "10.0.0.0/8" matches a URL that has an address as its host; and
        "*" is everything.

        Args:
            name: The job's name.
            url: An http or https URL.
            *triggers: As for `job`.
            method: The default is "GET".
            headers: They replace onbeat's own of the same name.
            body: Text, sent as UTF-8. Give its `Content-Type` in `headers`.
            accept: The statuses that mean success, such as `["2xx", 404]`. The default is "2xx".
            deadline: The time for the whole call. The default is the job's `timeout`, or else 60 s.
            redirects: Follow up to 10 redirects. By default a redirect is judged by `accept`.
            sharding_context: Send ElasticJob's JSON in a `shardingContext` header.
            **options: Those of `job`.

        Raises:
            ConfigError: The URL is wrong, the extra is missing, or as for `job`.
        """
        action_options, job_options = split_action(options, HttpJobOptions)
        self._declare_action(
            name, Http.checked(url, **action_options), _flattened(triggers), job_options
        )

    @overload
    def task(
        self,
        function: Callable[P, Coroutine[Any, Any, R]],
        /,
        **options: Unpack[TaskDeclarationOptions],
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...

    @overload
    def task(
        self, function: Callable[P, R], /, **options: Unpack[TaskDeclarationOptions]
    ) -> Task[P, R, R]: ...

    @overload
    def task(self, /, **options: Unpack[TaskDeclarationOptions]) -> TaskDecorator: ...

    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        **options: Unpack[TaskDeclarationOptions],
    ) -> Any:
        """Declare the decorated function as a task, which callers enqueue for now or for later.

        Write `@app.task`, or `@app.task(...)` with options. The result is a `Task`. Annotate the
        parameters, because the arguments are stored as JSON and rebuilt from the annotations.

        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.task(retries=5, backoff="1m")
        ... def charge(cents: int) -> str:
        ...     return f"charged {cents}"
        >>> with Harness(app):
        ...     charge.enqueue(500).result()
        'charged 500'

        Runs of one task and priority start in order of readiness, except that large payloads and
        runs that have seen a crash queue apart. Tasks of equal priority share the free workers
        evenly, after due windows.

        A decorator under this one gets each argument by position or by name, as `enqueue` got it.
        It may supply arguments of its own, whose parameters need annotations too.

        Args:
            function: A plain or coroutine function.
            failover: Whether a run starts again, without using a retry, if its node dies or stops.
                For a task the default is True, so it may run more than once.
            lock: A lock from `app.lock(...)`, whose name may be a template over the arguments. A
                run that finds it held waits and asks again, without using an attempt.
            rate: The most starts in any period on all nodes together, such as "5/s", "60/m" or
                "3/10s". Retries count too, and the other runs wait. A start also counts if a crash
                cuts it short or it finds its `lock` held.
            partition: A template over the arguments, such as "{tenant_id}". Partitions that have
                ready runs take turns. A free worker goes first to the one that has the fewest
                running. Runs without a partition share one. A run that a producer stored under
                another partition is moved without using an attempt, and does not take turns until
                then.
            partition_concurrency: The most runs of each partition at once.
            partition_rate: A rate for each partition.
            ordered: Run each partition's calls one at a time, in the order of their enqueueing. A
                retry holds back those behind it, and a dead letter does not. A dead letter that is
                retried goes before the runs that still wait. A deploy that adds this option keeps
                the order of the waiting runs.
            expires: A run or a retry that has not started this long after it was due is skipped.
                `onbeat retry` runs it after all, and it then no longer expires.
            **options: As for `job`: `name`, `aliases`, `group`, `description`, `retries`,
                `backoff`, `retry_on`, `fail_on`, `on_failure`, `timeout`, `warn_after`,
                `expect_success_every`, `isolate`, `keep_logs`, `priority`, `concurrency`, `prefer`
                and `require`.

        Raises:
            ConfigError: An option is unknown or wrong, or the others leave it without effect; or
                another job has the name. `partition_concurrency` above 1 is refused with `ordered`.
        """
        declared = task_definition(self._naming_on_failure(options))

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            pool = pool_of(body_of(function, "@app.task"))
            name = self._name_of(function, options)
            codec = Codec(without_locks(function), name, self._registry.settings.max_payload)
            definition = replace(declared, parameters=codec.parameters())
            partition_of = partition_function(declared.partition, without_locks(function))
            rules = RetryRules.read(options)
            handler = Handler(function, pool, retry_rules=rules, partition_of=partition_of)

            def build(settings: DeclarationSettings) -> BuiltJob:
                limited = codec.limited_to(settings.max_payload)
                return BuiltJob(handler._replace(codec=limited), definition)

            self._registry.add(name, build, options.get("lock"))
            return Task(function, name, definition, codec, self, partition_of)

        return declare if function is None else declare(function)

    def _declare_action(
        self, name: str, action: Action, triggers: list[Trigger], options: JobOptions
    ) -> None:
        for option in ("retry_on", "fail_on"):
            if option in options:
                raise ConfigError(
                    f"{option}= has no effect on a command or an HTTP call, which raises no "
                    "exceptions; remove it"
                )
        if options.get("keep_logs"):
            raise ConfigError(
                "keep_logs= has no effect on a command or an HTTP call, whose output is always "
                "kept; remove it"
            )
        handler = action_handler(action, self._prefix + checked_name(name, "name"))
        declare = self._job_decorator(triggers, {**options, "name": name}, lambda *_: handler)
        declare(handler.call)

    def _job_decorator(
        self,
        triggers: list[Trigger],
        options: JobOptions,
        make_handler: Callable[[Callable[..., Any], str, str], Handler],
        continuous: bool = False,
    ) -> Callable[[F], F]:
        """`make_handler` takes the function, the job's name and the scheduler's zone."""
        after = checked_after(options.get("after"), self._registry.upstream_name)
        named_options = self._naming_on_failure(options)
        builder = _JobBuilder(triggers, named_options, after, continuous, make_handler)
        # So that a wrong option is refused where it is written.
        builder.timing_in(self._registry.settings.timezone)

        def declare(function: F) -> F:
            name = self._name_of(function, options)
            self._registry.add(name, partial(builder.build, function, name), options.get("lock"))
            return function

        return declare

    def _naming_on_failure(self, options: CommonOptions) -> Any:
        """The options, with the name of the `on_failure` task in place of the task itself."""
        task = options.get("on_failure")
        if not callable(task):
            return options
        if not (isinstance(task, Task) and self._may_share_a_scheduler_with(task._owner)):
            raise ConfigError(
                f"on_failure={short_repr(task)} is not a task of this scheduler; "
                "declare it with @app.task"
            )
        return {**options, "on_failure": task.name}

    def _may_share_a_scheduler_with(self, other: object) -> bool:
        registries = (self._registry, cast(JobDecorators, other)._registry)
        return other is self or any(each.is_includable for each in registries)

    def _name_of(self, function: Callable[..., Any], options: CommonOptions) -> str:
        return checked_name(self._prefix + name_of(function, options), "name")


class _JobBuilder(Struct):
    """Builds a scheduled job. It is a class because closures would take 2 kB more for each job."""

    triggers: list[Trigger]
    options: JobOptions
    after: After
    continuous: bool
    make_handler: Callable[[Callable[..., Any], str, str], Handler]
    timezone: str = ""
    timing: tuple[Definition, Schedule] | None = None

    def timing_in(self, timezone: str) -> tuple[Definition, Schedule]:
        if not self.timing or timezone != self.timezone:
            schedule = schedule_of(self.triggers, timezone)
            definition = job_definition(schedule, self.options, self.after)
            self.timing = replace(definition, continuous=self.continuous), schedule
            self.timezone = timezone
        return self.timing

    def build(
        self, function: Callable[..., Any], name: str, settings: DeclarationSettings
    ) -> BuiltJob:
        handler = self.make_handler(function, name, settings.timezone)
        handler = with_hooks(handler, hooks_of(self.options), name)
        handler = with_strategy(handler, self.options.get("strategy"))
        handler = handler._replace(retry_rules=RetryRules.read(self.options))
        return BuiltJob(handler, *self.timing_in(settings.timezone))


def _function_handler(function: Callable[..., Any], name: str, timezone: str) -> Handler:
    return function_handler(function, name)


def _flattened(triggers: Iterable[Any]) -> list[Trigger]:
    flat: list[Trigger] = []
    for each in triggers:
        flat += each if isinstance(each, list | tuple) else [each]
    return flat
