"""The shop's settings, which only the factories read."""

import os
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Settings:
    database_url: str
    mail_url: str
    time_to_pay: str = "30m"

    @classmethod
    def from_environment(cls) -> Self:
        time_to_pay = os.environ.get("TIME_TO_PAY", cls.time_to_pay)
        return cls(os.environ["DATABASE_URL"], os.environ["MAIL_URL"], time_to_pay)
