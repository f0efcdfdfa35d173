"""`--factory`, and the refusals of the flags of `onbeat run` that need no process."""

import pytest

from onbeat.cli.options import read_size

FACTORIES = """\
from onbeat import Scheduler
def create():
    app = Scheduler("memory://")
    @app.task
    def pay(): ...
    return app
def forgetful(): create()
def failing(): raise OSError("redis://:hunter2@db")
def starting(): create().start()
def demanding(settings): ...
async def awaited(): ...
ready = create()
"""


def test_check_calls_the_factory(onbeat, write):
    write("shop.py", FACTORIES)
    jobs = onbeat("check", "--factory", "shop:create", "--json").json()
    assert [job["name"] for job in jobs] == ["pay"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("check shop:create", "add --factory"),
        ("check --factory shop", "needs the function's name"),
        ("check --factory shop:absent", "nothing named 'absent'"),
        ("check --factory shop:ready", "leave out --factory"),
        ("check --factory shop:forgetful", "returned None"),
        ("check --factory shop:failing", "OSError: redis://:***@db"),
        ("check --factory shop:starting", "the scheduler is started"),
        ("check --factory shop:demanding", "argument: 'settings'"),
        ("check --factory shop:awaited", "not a plain function"),
        ("check --factory jobs.toml", "is for a Python application"),
        ("run shop --workers 0", "workers=0"),
        ("run shop --max-runs 0", "--max-runs=0"),
        ("run shop --max-runs 1000000000001", "from 1 to 1,000,000,000,000"),
        ("run shop --processes 257", "from 1 to 256"),
        ("run shop --max-memory 512", "like 512MB"),
        ("run shop --max-memory 0MB", "like 512MB"),
        ("run shop --health nowhere", "--health 'nowhere' is not an address"),
        ("run absent.toml --reload", "no file"),
        ("run --allow-commands --reload", "needs a TARGET"),
    ],
)
def test_a_mistake_gets_one_message(onbeat, write, command, expected):
    write("shop.py", FACTORIES)
    assert expected in onbeat(*command.split()).refusal()


@pytest.mark.parametrize("text", ["512MB", "512m", "512Mi", "512 MiB", "0.5GB", "524288kb"])
def test_a_size_has_many_spellings(text):
    assert read_size(text, "--max-memory") == 512 * 2**20
