"""Other systems' expressions mean the same in a preview, an override and a stored job."""

import pytest

from onbeat.triggers import Cron
from onbeat.triggers.schedule import schedule_of


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"schedule": "0 8 1-7 * mon", "dialect": "celery"}, Cron("0 0 8 1-7 * MON")),
        ({"schedule": "0 10 ? * 2 *", "dialect": "aws"}, Cron("0 10 * * MON")),
        (
            {"schedule": "cron(0 10 * * ? *)", "timezone": "Asia/Tokyo"},
            Cron("TZ=Asia/Tokyo 0 10 * * *"),
        ),
        ({"schedule": "CRON_TZ=Asia/Tokyo 0 9 * * *"}, Cron("0 9 * * *", timezone="Asia/Tokyo")),
        ({"schedule": "@every 90s"}, Cron("@every 1m30s")),
    ],
)
def test_an_expression_is_taken_everywhere(shop, operator, given, meant):
    words = schedule_of(meant, "UTC").words
    assert operator.read("preview", **given)["in_words"] == words
    operator.write("jobs/sync/override", given, "PUT")
    assert operator.read("jobs/sync")["in_words"] == words
    table = {"command": "true", "timezone": "UTC", **given}
    table["cron"] = table.pop("schedule")
    operator.write("stored-jobs/moved", {"table": table}, "PUT")
    assert operator.read("jobs/moved")["in_words"] == words
