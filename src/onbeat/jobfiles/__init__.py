"""Jobs files and crontabs. Both are read into tables, and a table declares one job."""

from onbeat.jobfiles.crontab import parse_crontab, read_crontab
from onbeat.jobfiles.reading import Finding, Reading, Table
from onbeat.jobfiles.tables import declaration
from onbeat.jobfiles.toml import parse_toml, read_toml
from onbeat.registry import Declaration

__all__ = [
    "Declaration",
    "Finding",
    "Reading",
    "Table",
    "declaration",
    "parse_crontab",
    "parse_toml",
    "read_crontab",
    "read_toml",
]
