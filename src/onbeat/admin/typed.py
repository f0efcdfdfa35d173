"""A schedule as an operator types it into one field."""

from onbeat.triggers import Cron, Every, Trigger


def typed_trigger(text: str, dialect: str | None = None) -> Trigger:
    """An interval such as "every 5m", or else a cron expression."""
    words = text.split(maxsplit=1) if isinstance(text, str) else []
    if words[:1] and words[0].lower() == "every":
        return Every("".join(words[1:]).strip())
    return Cron(text, dialect)
