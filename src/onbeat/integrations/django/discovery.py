"""Imports the `jobs.py` and the `tasks.py` of each installed app.

A `tasks.py` may be written for another queue, such as Celery. If one fails to import, and itself
imports neither onbeat nor `django.tasks` nor a `jobs` module, that is only a warning.
"""

import logging
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from django.apps import apps
from django.utils.module_loading import module_has_submodule

log = logging.getLogger("onbeat")

_OUR_IMPORTS = re.compile(
    rb"^\s*(from|import)\s+(onbeat\b|django\.tasks\b|django import .*\btasks\b|[\w.]*\bjobs\b)",
    re.MULTILINE,
)


def import_declaring_modules() -> list[ModuleType]:
    """Import the modules, and return them."""
    modules = []
    for last_name in ("jobs", "tasks"):
        for config in apps.get_app_configs():
            if not module_has_submodule(config.module, last_name):
                continue
            name = f"{config.name}.{last_name}"
            try:
                modules.append(import_module(name))
            except Exception as error:
                # Another queue's module may need a library or a set-up that only its worker has.
                if last_name == "jobs" or _is_written_for_onbeat(name):
                    raise
                log.warning("onbeat has no jobs from %s, which did not import: %r", name, error)
    return modules


def _is_written_for_onbeat(name: str) -> bool:
    """Whether the module's source imports onbeat, `django.tasks` or a `jobs` module."""
    if not (spec := find_spec(name)):
        return False
    folders = spec.submodule_search_locations or ()
    files = [file for folder in folders for file in Path(folder).rglob("*.py")]
    files = files or [Path(spec.origin or "")]
    return any(file.is_file() and _OUR_IMPORTS.search(file.read_bytes()) for file in files)
