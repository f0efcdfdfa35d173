"""Writes a `Conversion` as a Python module."""

import builtins
import keyword
import re

from onbeat._convert.entries import Call, Conversion, Entry, Reference
from onbeat._convert.literals import MODULES, literal
from onbeat.triggers import __all__ as trigger_names

_WIDTH = 100


def module_text(conversion: Conversion, *, in_django: bool) -> str:
    """The module. With `in_django` its jobs go on the project's scheduler, else on a new one."""
    return _Module(conversion, in_django).text()


class _Module:
    """Gives each import and function a name of its own while the module is written."""

    def __init__(self, conversion: Conversion, in_django: bool) -> None:
        self._conversion = conversion
        self._in_django = in_django
        self._taken = {"app", "Scheduler", *MODULES, *trigger_names, *vars(builtins)}
        self._taken.update(keyword.kwlist)
        self._imported: dict[tuple[str, str], str] = {}
        self._modules: set[str] = set()

    def text(self) -> str:
        conversion = self._conversion
        head = [f'"""Jobs converted from {conversion.library}."""']
        notes = [_comment(f"Warning: {warning}") for warning in conversion.warnings]
        notes += [_comment(f"Not converted: {failure}") for failure in conversion.failures]
        start = [] if self._in_django else ["app = Scheduler()  # $ONBEAT_STORE names the store."]
        if conversion.setup:
            function, reason = conversion.setup
            start += [_comment(reason), f"{self._reference(function)}()"]
        jobs = [self._job(entry) for entry in conversion.entries]
        blocks = ["\n".join(lines) for lines in (head, notes, *self._imports(), start) if lines]
        return "\n\n\n".join(["\n\n".join(blocks), *jobs]) + "\n"

    def _imports(self) -> list[list[str]]:
        ours = ["from onbeat import Scheduler"]
        if self._in_django:
            ours = ["from onbeat.integrations.django import app"]
        triggers = [each for entry in self._conversion.entries for each in entry.triggers]
        kinds = {type(each).__name__ for each in triggers}
        if any(getattr(each, "exclude", None) for each in triggers):
            kinds.add("CronPattern")
        if kinds:
            ours.append(f"from onbeat.triggers import {', '.join(sorted(kinds))}")
        theirs = [
            f"from {module} import {name}" + ("" if alias == name else f" as {alias}")
            for (module, name), alias in sorted(self._imported.items())
        ]
        setup = []
        if self._conversion.needs_django:
            setup = [
                "import django",
                "django.setup()  # $DJANGO_SETTINGS_MODULE names the settings.",
            ]
        return [[f"import {module}" for module in sorted(self._modules)], ours, setup, theirs]

    def _job(self, entry: Entry) -> str:
        lines = [_comment(f"Differs: {difference}") for difference in entry.differences]
        name = f"name={literal(entry.name)}"
        arguments = [*map(repr, entry.triggers), name, *self._keywords(entry.options)]
        if not entry.triggers:
            lines.append(_comment(f"{entry.off}, so only an operator starts it."))
            arguments = [name]
        elif entry.off:
            lines.append(_comment(f"{entry.off}, so only an operator starts it. Its schedule:"))
            lines.append(_comment(f"@app.job({', '.join(arguments)})"))
            arguments = [name]
        lines.append(_call("@app.job", arguments, ""))
        body = self._body(entry.call)
        words = re.sub(r"[^a-z0-9]+", "_", entry.name.lower()).strip("_")[:50]
        function = self._free(words if words[:1].isalpha() else f"job_{words}", "{}_job")
        lines.append(f"{'async ' if entry.call.is_async else ''}def {function}() -> None:")
        return "\n".join([*lines, body])

    def _body(self, call: Call) -> str:
        function = ("await " if call.is_async else "") + self._reference(call.function)
        arguments = [literal(each, self._modules) for each in call.args]
        text = _call(function, arguments + self._keywords(call.kwargs), "    ")
        return f"{text}.{call.then}()" if call.then else text

    def _keywords(self, values: dict[str, object]) -> list[str]:
        if all(map(_is_keyword_argument, values)):
            return [f"{key}={literal(value, self._modules)}" for key, value in values.items()]
        return [f"**{literal(values, self._modules)}"]

    def _reference(self, reference: Reference) -> str:
        name, dot, rest = reference.path.partition(".")
        key = (reference.module, name)
        if key not in self._imported:
            self._imported[key] = self._free(name, "original_{}")
        return f"{self._imported[key]}{dot}{rest}"

    def _free(self, wanted: str, otherwise: str) -> str:
        name, number = otherwise.format(wanted) if wanted in self._taken else wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def _is_keyword_argument(key: object) -> bool:
    # Python normalises names that are not ASCII, which could change them.
    plain = isinstance(key, str) and key.isascii() and key.isidentifier()
    return plain and key not in (*keyword.kwlist, "__debug__")


def _call(function: str, arguments: list[str], indent: str) -> str:
    line = f"{indent}{function}({', '.join(arguments)})"
    if len(line) <= _WIDTH:
        return line
    lines = [f"{function}(", *(f"    {each}," for each in arguments), ")"]
    return "\n".join(indent + each for each in lines)


def _comment(text: str) -> str:
    return "# " + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
