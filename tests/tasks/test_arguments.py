"""Arguments and results come back as the annotations say, or are refused at once."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest

from onbeat import ConfigError, RunFailed, Scheduler


class Currency(enum.Enum):
    EUR = "eur"


@dataclass
class Payment:
    amount: Decimal
    currency: Currency
    note: Any = None


class Invoice(pydantic.BaseModel):
    total: Decimal
    due_on: date = pydantic.Field(alias="dueOn")


@pytest.fixture
def app():
    return Scheduler("memory://")


def echo_of(app, kind):
    def echo(value):
        return value

    echo.__annotations__ = {"value": kind, "return": kind}
    return app.task(echo)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Payment, Payment(Decimal("0.10"), Currency.EUR)),
        (list[Invoice], [Invoice(total=Decimal("0.10"), dueOn=date(2030, 1, 7))]),
        (list[Payment] | None, [Payment(Decimal("1E+30"), Currency.EUR, {"a": [1]})]),
        (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=UTC)),
        (dict[UUID, date], {uuid4(): date(2030, 1, 2)}),
        (tuple[int, timedelta, bytes], (2**70, timedelta(seconds=1.5), b"\0\xff")),
        (set[Literal["a", "b"]], {"a"}),
        (str, "\0 'é' \\u0000 🕗"),
        (Any, {"a": [1, 2.5, None, True]}),
    ],
)
@pytest.mark.slow
def test_a_value_comes_back_as_it_went(app, kind, value):
    echo = echo_of(app, kind)
    with app:
        assert repr(echo.enqueue(value).result(30)) == repr(value)


@pytest.mark.slow
def test_text_survives_every_store(any_store_url, namespace):
    app = Scheduler(any_store_url, namespace=namespace)
    echo, text = echo_of(app, str), "\0 '\"%(x)s :a \\ \t🕗"
    with app:
        assert echo.using(key="'%s :a 🕗").enqueue(text).result(30) == text


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (int, "42", r"Expected `int`, got `str` - at `\$.value`"),
        (int, None, "got `null`"),
        (Currency, "usd", "'usd'"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (Any, object(), "cannot be stored as JSON"),
        (Any, date(2030, 1, 2), "value is of type date, but would come back as a different str"),
        (dict, {"at": [Decimal(1)]}, r"value\['at'\]\[0\] is of type Decimal"),
        (dict, {1: 2}, "a key of value is of type int"),
        (Payment, Payment(Decimal(1), Currency.EUR, uuid4()), "value.note is of type UUID"),
        (float | None, float("nan"), "different NoneType"),
        (str, "\ud800", "do not fit"),
        (str, "x" * 2**20, "over the limit of 1,048,576"),
        (date | datetime, date(2030, 1, 2), "a type that JSON cannot keep"),
        ("NotImported", 1, "outside TYPE_CHECKING"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_not_is_refused(app, kind, value, message):
    with pytest.raises(ConfigError, match=message):
        echo_of(app, kind).enqueue(value)
    assert app.admin.runs() == []


def test_a_value_that_contains_itself_is_refused(app):
    value = []
    value.append(value)
    with pytest.raises(ConfigError, match="recursion"):
        echo_of(app, Any).enqueue(value)


@pytest.mark.slow
def test_every_kind_of_parameter_works(app):
    @app.task
    async def mixed(a: int, b: int = 2, /, *rest: UUID, self: str = "s", **extra: date) -> str:
        return repr((a, b, rest, self, extra))

    calls = [((1,), {}), ((1, 3, uuid4()), {"self": "t", "a": date(2030, 1, 2)})]
    with app:
        for args, kwargs in calls:
            expected = asyncio.run(mixed(*args, **kwargs))
            assert mixed.enqueue(*args, **kwargs).result(30) == expected


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing a required argument: 'value'"),
        ((1, 2), {}, "too many"),
        ((1,), {"x": 1}, "'x'"),
    ],
)
def test_a_call_that_does_not_fit_the_signature_is_refused(app, args, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        echo_of(app, int).enqueue(*args, **kwargs)


@pytest.mark.slow
def test_a_result_that_cannot_be_kept_does_not_repeat_the_work(app):
    calls = []

    @app.task(retries=3)
    def work():
        calls.append(1)
        return object()

    with app, pytest.raises(RunFailed, match="succeeded: its result was not kept"):
        work.enqueue().result(30)
    assert calls == [1]


def test_the_limit_on_payloads_can_be_set():
    echo = echo_of(Scheduler("memory://", max_payload=20), str)
    assert echo.enqueue("x" * 8).status() == "pending"
    with pytest.raises(ConfigError, match="21 bytes"):
        echo.enqueue("x" * 9)
