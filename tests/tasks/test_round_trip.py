"""A handler gets a value of the same type that behaves the same, or the caller is refused."""

import dataclasses
import enum
import functools
import threading
import tracemalloc
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from pydantic.alias_generators import to_camel

from onbeat import ConfigError, RunFailed, Scheduler
from onbeat.testing import Harness
from onbeat.triggers import Every

BERLIN = datetime(2030, 3, 30, 8, tzinfo=ZoneInfo("Europe/Berlin"))


class Currency(enum.StrEnum):
    EUR = "eur"


class Pay(BaseModel):
    cents: int


class Refund(Pay):
    pass


class Basket(BaseModel):
    payments: list[Pay]


class Login(BaseModel):
    password: SecretStr


class Hidden(BaseModel):
    fee: int = Field(0, exclude=True)


class Renamed(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")
    first_name: str
    balance: Decimal = 0

    @pydantic.computed_field
    def initial(self) -> str:
        return self.first_name[0]


class Transfer(BaseModel):
    payer: str = Field(alias="from")
    cents: int = Field(validation_alias=pydantic.AliasChoices("amount", "sum"))
    note: str = Field("", serialization_alias="memo")


class Lenient(BaseModel):
    note: str = None
    parts: list["Lenient"] = []


class Guarded(BaseModel):
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


class Doubled(BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def double(cls, cents):
        return cents * 2


class Private(BaseModel):
    _approved: bool = False

    def approved(self):
        self._approved = True
        return self


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    detail: Any = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Patch(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: UUID = Field(default_factory=uuid4)
    name: str | None = None
    note: str | None = None
    pets: list[Cat | Dog] = []


Patches = pydantic.RootModel[list[Patch]]


@dataclasses.dataclass
class Line:
    amount: Decimal
    detail: Any = None

    @functools.cached_property  # noqa: TID251
    def rounded(self):
        return round(self.amount)


@dataclasses.dataclass
class Discount(Line):
    pass


@attrs.define
class Parcel:
    weight: float


class Point(NamedTuple):
    x: int
    y: int


class Row(TypedDict):
    a: int
    b: date


class Ticket(msgspec.Struct):
    detail: Any


def changed(value, **attributes):
    vars(value).update(attributes)
    return value


def echo_of(app, kind, seen=None):
    def echo(value):
        if seen is not None:
            seen.append(value)
        return value

    echo.__annotations__ = {"value": kind, "return": kind}
    return app.task(echo)


def there_and_back(kind, value):
    """What the handler got, and what the caller got from it."""
    app, seen = Scheduler("memory://"), []
    echo = echo_of(app, kind, seen)
    with Harness(app):
        result = echo.enqueue(value).result()
    return seen[0], result


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Pay, Pay(cents=1)),
        (Refund, Refund(cents=1)),
        (Hidden, Hidden()),
        (Renamed, Renamed(user_id=7)),
        (Transfer, Transfer(**{"from": "Ada", "sum": 5, "note": "rent"})),
        (Lenient, Lenient(parts=[Lenient(), Lenient(note="a")])),
        (Guarded, Guarded()),
        (Camel, Camel(firstName="Ada", balance=Decimal("1.50"))),
        (Loose, Loose(detail={"a": [1]}, extra="x")),
        (Line, changed(Line(Decimal("2.50")), rounded=2)),
        (Parcel, Parcel(1.5)),
        (Point, Point(1, 2)),
        (Row, {"a": 1, "b": date(2030, 1, 2)}),
        (tuple, (1, "a")),
        (frozenset[Currency], frozenset([Currency.EUR])),
        (float, -0.0),
        (Decimal, Decimal("NaN")),
        (datetime, datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=9)))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_ordinary_value_arrives_the_same(kind, value):
    assert [repr(each) for each in there_and_back(kind, value)] == [repr(value)] * 2


def test_a_model_that_is_not_valid_is_refused_without_its_values():
    echo = echo_of(Scheduler("memory://"), Pay)
    with pytest.raises(ConfigError, match=r"Pay\.cents is not valid") as refusal:
        echo.enqueue(Pay.model_construct(cents="hunter2"))
    assert "hunter2" not in str(refusal.value)


def test_a_model_still_knows_which_fields_were_set():
    patch = Patch(name=None, pets=[Dog()])
    for got in there_and_back(Patches, Patches([patch])):
        assert got.root == [patch]
        assert got.model_dump(exclude_unset=True) == [{"name": None, "pets": [{}]}]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (float, 5, 5.0),
        (Camel, Camel(firstName="Ada"), Camel(firstName="Ada", balance=Decimal(0))),
        (datetime, BERLIN.astimezone(ZoneInfo("UTC")), BERLIN.astimezone(UTC)),
    ],
)
def test_a_whole_number_stands_for_any_and_a_fixed_zone_for_its_offset(kind, value, expected):
    assert repr(there_and_back(kind, value)[0]) == repr(expected)


ALTERED = [
    (Login, Login(password="hunter2"), "value.password is a secret.*pass an id"),
    (Hidden, Hidden(fee=5), "value.fee would come back with another value.*excluded"),
    (Doubled, Doubled(cents=1), "value.cents would come back with another value"),
    (Private, Private().approved(), "value._approved would come back with another value"),
    (Pay, Refund(cents=1), "value is of type Refund.*different Pay; annotate it as Refund"),
    (Basket, Basket(payments=[Refund(cents=1)]), r"value.payments\[0\] is of type Refund"),
    (Loose, Loose(detail=date(2030, 1, 2)), "value.detail is of type date"),
    (Loose, Loose(extra=(1,)), "value.extra is of type tuple"),
    (Line, Discount(Decimal(1)), "value is of type Discount"),
    (Line, changed(Line(Decimal(1)), paid=True), "value.paid is not a field"),
    (Ticket, Ticket({1}), "value.detail is of type set"),
    (Any, (1, 2), "value is of type tuple, but would come back as a different list"),
    (Sequence[int], (1, 2), "value is of type tuple"),
    (tuple[int, int], Point(1, 2), "value is of type Point"),
    (dict, defaultdict(list), "value is of type defaultdict"),
    (dict, OrderedDict(a=1), "convert it to dict yourself"),
    (str, Currency.EUR, "value is of type Currency"),
    (set[str], {Currency.EUR}, "an item of value is of type Currency"),
    (set, {date(2030, 1, 2)}, "an item of value is of type date"),
    (date, "2030-01-02", "value is of type str"),
    (Decimal, 0.1, "value is of type float"),
    (float, 2**53 + 1, "value is of type int"),
    (bytes, bytearray(b"a"), "value is of type bytearray"),
    (datetime, BERLIN, r"value is in the zone Europe/Berlin.*astimezone\(UTC\)"),
]


@pytest.mark.parametrize(("kind", "value", "message"), ALTERED, ids=lambda v: type(v).__name__)
def test_a_value_that_would_change_is_refused_as_an_argument_or_a_result(kind, value, message):
    app = Scheduler("memory://")
    echo = echo_of(app, kind)

    def give():
        return value

    give.__annotations__ = {"return": kind}
    give = app.task(give)
    with Harness(app) as cluster:
        with pytest.raises(ConfigError, match=message) as refusal:
            echo.enqueue(value)
        with pytest.raises(ConfigError, match=message):
            echo.schedule(Every("1h"), key=1, args=[value])
        assert (cluster.runs(), echo.schedules()) == ([], [])
        with pytest.raises(RunFailed, match=message.replace("value", "result", 1)):
            give.enqueue().result()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, "x" * 30_000_000),
        (list, [["x" * 1000] * 1000] * 1000),
        (Line, Line(Decimal(1), {"a": b"x" * 30_000_000})),
        (Loose, Loose(detail=[[None] * 10_000] * 10_000)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.matrix
def test_a_huge_value_is_refused_without_being_encoded(kind, value):
    echo = echo_of(Scheduler("memory://"), kind)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"more than 2,097,152 bytes .* over the limit"):
            echo.enqueue(value)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-3.5)), ZoneInfo("Asia/Tokyo")])
LEAVES = [
    (int, st.integers()),
    (float, st.floats()),
    (str, st.text()),
    (bytes, st.binary()),
    (Decimal, st.decimals()),
    (UUID, st.uuids()),
    (Currency, st.just(Currency.EUR)),
    (date, st.dates()),
    (time, st.times(timezones=ZONES)),
    (datetime, st.datetimes(timezones=ZONES)),
    (timedelta, st.timedeltas()),
]


@st.composite
def typed_values(draw, depth=3):
    """An annotation and a value for it. The annotation is sometimes too vague."""
    shape = draw(st.sampled_from(["leaf", "list", "tuple", "dict", "dataclass", "model"]))
    if shape == "leaf" or not depth:
        kind, values = draw(st.sampled_from(LEAVES))
        value = draw(values)
    else:
        inner, part = draw(typed_values(depth - 1))
        if shape == "dataclass":
            kind = dataclasses.make_dataclass("Record", [("part", inner)])
            value = kind(part)
        elif shape == "model":
            options = st.sampled_from([{}, {}, {"exclude": True}, {"serialization_alias": "p"}])
            kind = pydantic.create_model("Model", part=(inner, Field(None, **draw(options))))
            value = kind.model_construct(part=part)
        else:
            kind, value = {
                "list": (list[inner], [part, part]),
                "tuple": (tuple[inner, ...], (part,)),
                "dict": (dict[str, inner], {"key": part}),
            }[shape]
    return (Any if draw(st.integers(0, 7)) == 7 else kind), value


def portrait(value):
    """Every type and detail by which a handler could tell two values apart."""
    if isinstance(value, list | tuple):
        return type(value), [portrait(each) for each in value]
    if isinstance(value, dict):
        return type(value), {key: portrait(each) for key, each in value.items()}
    if hasattr(value, "part"):
        return type(value), portrait(value.part)
    if isinstance(value, datetime | time):
        offset = value.tzinfo and value.tzinfo.utcoffset(None)
        return type(value), value.isoformat(), offset, value.tzinfo is None and value.fold
    return type(value), repr(value)


@pytest.mark.slow
def test_any_value_arrives_the_same_or_is_refused():
    arrived = []

    @settings(max_examples=300)
    @given(typed_values())
    def check(typed):
        kind, value = typed
        try:
            argument, result = there_and_back(kind, value)
        except ConfigError:
            arrived.append(False)
        else:
            arrived.append(True)
            assert portrait(argument) == portrait(result) == portrait(value)

    check()
    assert 0.5 < sum(arrived) / len(arrived) < 0.95
