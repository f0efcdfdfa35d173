"""The version of what stores keep, and which releases may open it."""

from onbeat.model.errors import FormatTooNew
from onbeat.stores.urls import StoreUrl

# The format that this release writes, and the oldest format whose releases can still use it.
# Steps only add, so during a rolling deploy the older nodes carry on.
FORMAT = 1
OLDEST_READER = 1


def refuse_if_too_new(url: StoreUrl, version: int, oldest_reader: int) -> None:
    if oldest_reader > FORMAT:
        raise FormatTooNew(
            f"{url} is in format {version}, which needs a release that knows format "
            f"{oldest_reader}; this one knows format {FORMAT}, so upgrade onbeat"
        )
