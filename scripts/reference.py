"""Writes the pages of docs/reference/ from the code. Run it with `make reference`.

The pages must not change with the version of Python or of a dependency, because a test checks that
they are current. So griffe reads the source without importing it, and the flags of a command come
from their own attributes, and not from Typer's rendering of them.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import griffe
import typer

from onbeat.cli.app import app
from onbeat.metrics.prometheus import Samples
from onbeat.web.rest import _document

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs/reference"

# A name that `onbeat` shares with another of these modules is described on that module's page.
MODULES_BY_PAGE = {
    "python.md": ["onbeat"],
    "tasks.md": ["onbeat.tasks"],
    "triggers.md": ["onbeat.triggers"],
    "locks.md": ["onbeat.locks"],
    "admin.md": ["onbeat.admin"],
    "events.md": ["onbeat.events"],
    "testing.md": ["onbeat.testing"],
    "timers.md": ["onbeat.timers"],
    "web.md": ["onbeat.web"],
    "metrics.md": ["onbeat.metrics"],
    "integrations.md": [
        f"onbeat.integrations.{name}"
        for name in ("django", "django.operations", "alembic", "gunicorn", "sentry")
    ],
}
# What a reader looks for first. The other names follow in the order of the alphabet.
FIRST = ("Scheduler", "Jobs", "current_run", "RunContext", "Task", "Cron", "Locks", "Admin")
LINE_LENGTH = 88

Blocks = Iterator[str]


def pages() -> dict[str, str]:
    """Return the text of each page, by its file's name."""
    package = griffe.load("onbeat", search_paths=[ROOT / "src"], allow_inspection=False)
    made = {
        name: page("the docstrings", python_page(package, paths))
        for name, paths in MODULES_BY_PAGE.items()
    }
    return made | {
        "commands.md": page("each command's `--help`", commands_page()),
        "routes.md": page("the OpenAPI document", routes_page(_document())),
        "series.md": page("the metrics' help texts", series_page()),
    }


# Markdown


def page(source: str, blocks: Iterable[str]) -> str:
    title, *rest = filter(None, blocks)
    notice = f"*This page is generated from {source} by `make reference`. Do not edit it.*"
    return "\n\n".join([title, notice, *rest]) + "\n"


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"


def escaped(text: str) -> str:
    """Keep what is outside backticks from being taken for HTML or emphasis."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [each.replace("<", "&lt;").replace("*", r"\*") for each in parts[::2]]
    return "".join(parts)


def one_line(text: str | None) -> str:
    return escaped(" ".join((text or "").split()))


def paragraphs(text: str | None) -> Blocks:
    """Turn a docstring's prose, examples and indented code into Markdown."""
    # Indented code goes on across blank lines.
    for block in re.findall(r"^    .*(?:\n+    .*)*|^.+(?:\n.+)*", text or "", re.MULTILINE):
        if block.startswith("    "):
            yield fenced("", textwrap.dedent(block))
            continue
        prose, prompt, example = block.partition(">>> ")
        yield re.sub(r"\A([^-].*:)\n- ", r"\1\n\n- ", escaped(prose.rstrip()), flags=re.DOTALL)
        if prompt:
            yield fenced("pycon", re.sub(r" +# doctest:.*", "", prompt + example))


def entry(name: str, notes: Iterable[str], description: str | None) -> str:
    """One item of a list of arguments, fields or flags."""
    noted, said = ", ".join(filter(None, notes)), one_line(description)
    return f"- **`{name}`**" + (f" ({noted})" if noted else "") + (f": {said}" if said else "")


def titled(title: str, entries: Iterable[str]) -> str:
    listing = "\n".join(entries)
    return listing and f"{title}:\n\n{listing}"


def link(name: str, file: str = "") -> str:
    anchor = re.sub(r"[^\w\- ]", "", name.lower()).replace(" ", "-")
    return f"[`{name}`]({file}#{anchor})"


# The Python API


def python_page(package: griffe.Module, paths: list[str]) -> Blocks:
    depth = 2 if len(paths) > 1 else 1
    titles: dict[str, str] = {}
    if depth > 1:
        yield "# Integrations"
    for path in paths:
        module = package.modules_collection[path]
        names = sorted(exports(module), key=lambda name: (*(name != each for each in FIRST), name))
        homes = {name: other_home(package, name) if module is package else "" for name in names}
        yield f"{'#' * depth} `{path}`"
        yield from introduction(module)
        if len(names) > 2:
            yield "Contents: " + ", ".join(link(name, homes[name]) for name in names) + "."
        for name in names:
            if not homes[name]:
                yield from describe(name, resolved(module[name]), depth + 1, titles)


def exports(module: griffe.Module) -> list[str]:
    return [name for name in map(str, module.exports) if not name.startswith("_")]


def other_home(package: griffe.Module, name: str) -> str:
    for file, (path, *_) in MODULES_BY_PAGE.items():
        if path != "onbeat" and name in exports(package.modules_collection[path]):
            return file
    return ""


def resolved(member: Any) -> Any:
    return member.final_target if member.is_alias else member


def introduction(module: griffe.Module) -> Blocks:
    """The module's docstring, without the paragraphs that guide contributors around its files."""
    files = [name for name, each in module.members.items() if not each.is_alias and each.is_module]
    marks = [mark for name in files for mark in (f"`{name}`", f"{name}.py")]
    marks += ["This package", "The package"]
    for block in paragraphs(module.docstring.value):
        if block.startswith("```") or not any(mark in one_line(block) for mark in marks):
            yield block


def describe(name: str, thing: Any, depth: int, titles: dict[str, str]) -> Blocks:
    yield f"{'#' * depth} `{name}`"
    if thing.is_class:
        yield from describe_class(name, thing, depth, titles)
    elif thing.is_function:
        prefix = "async def" if "async" in thing.labels else "def"
        returns = f" -> {source_of(thing.returns)}" if thing.returns else ""
        yield fenced("python", signature(f"{prefix} {thing.name}", thing, returns))
        yield from docstring(thing, thing)
    else:
        if thing.annotation:
            yield fenced("python", f"{thing.name}: {source_of(thing.annotation)}")
        yield from docstring(thing)


def describe_class(name: str, kind: griffe.Class, depth: int, titles: dict[str, str]) -> Blocks:
    members = {}
    for owner in (*reversed(kind.mro()), kind):
        members |= {key: each for key, each in owner.members.items() if not each.is_alias}
    constructor = members.get("__init__")
    # Users do not build a class whose docstring says nothing of the private things that it takes.
    if constructor and is_built_by_users(kind, constructor):
        yield fenced("python", signature(f"class {name}", constructor))
    public_bases = [each for each in kind.resolved_bases if is_exported(each)]
    if public_bases:
        yield "A kind of " + " and ".join(f"`{each.name}`" for each in public_bases) + "."
    yield from docstring(kind, constructor)
    public = [each for key, each in members.items() if not key.startswith("_")]
    yield titled(
        "Attributes",
        (field(each) for each in public if is_field(each) and (each.annotation or each.docstring)),
    )
    own, shared = [], []
    for each in public:
        if each.is_function and not each.docstring:
            continue  # It overrides a method, which its base describes.
        # What a public base has is described there.
        if not is_field(each) and (each.parent is kind or not is_exported(each.parent)):
            # Classes that share a private base have its methods described once on a page.
            title = titles.setdefault(each.path, f"{name}.{each.name}")
            if title.startswith(f"{name}."):
                own.append((title, each))
            else:
                shared.append(link(title))
    if shared:
        yield f"It has these too: {', '.join(shared)}."
    for title, each in own:
        yield from describe(title, each, depth + 1, titles)


def is_built_by_users(kind: griffe.Class, constructor: griffe.Function) -> bool:
    text = " ".join(each.docstring.value for each in (kind, constructor) if each.docstring)
    return "Args:" in text or f"{kind.name}(" in text


def is_exported(kind: griffe.Class) -> bool:
    modules = (kind.modules_collection[path] for each in MODULES_BY_PAGE.values() for path in each)
    return any(kind.name in exports(module) for module in modules)


def is_field(member: Any) -> bool:
    return member.is_attribute and "property" not in member.labels


def field(attribute: griffe.Attribute) -> str:
    kind = f"`{source_of(attribute.annotation)}`" if attribute.annotation else ""
    return entry(attribute.name, [kind], attribute.docstring and attribute.docstring.value)


def source_of(expression: Any) -> str:
    return str(expression).replace("'", '"')


def parameters_of(function: griffe.Function) -> list[griffe.Parameter]:
    return [each for each in function.parameters if each.name not in ("self", "cls")]


def signature(start: str, function: griffe.Function, end: str = "") -> str:
    kinds = griffe.ParameterKind
    parts, previous = [], None
    for each in parameters_of(function):
        if previous is kinds.positional_only and each.kind is not previous:
            parts.append("/")
        if each.kind is kinds.keyword_only and previous not in (each.kind, kinds.var_positional):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        part = stars + each.name
        if each.annotation and not unpacked(each):
            part += f": {source_of(each.annotation)}"
        if each.default is not None and not stars:
            part += f" = {default_of(each.default)}"
        parts.append(part)
        previous = each.kind
    if previous is kinds.positional_only:
        parts.append("/")
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) <= LINE_LENGTH:
        return line
    return f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){end}"


def default_of(default: Any) -> str:
    """The source of a default. A constant gives way to its value, since users cannot import it."""
    if isinstance(default, griffe.ExprName) and default.canonical_path.startswith("onbeat."):
        constant = resolved(default.parent.modules_collection[default.canonical_path])
        if constant.is_attribute:
            return default_of(constant.value)
    if isinstance(default, griffe.ExprAttribute) and default.canonical_path.startswith("onbeat."):
        modules = default.first.parent.modules_collection
        owner = resolved(modules[default.first.canonical_path])
        # A field of a record that was built with no arguments, such as `_DEFAULTS.table`.
        if owner.is_attribute and str(owner.value).endswith("()"):
            return default_of(
                resolved(modules[owner.value.canonical_path])[default.last.name].value
            )
    return source_of(default)


def unpacked(parameter: griffe.Parameter) -> dict[str, Any]:
    """The type of each key, if the parameter is `**options: Unpack[SomeTypedDict]`."""
    annotation = parameter.annotation
    if not str(annotation).startswith("Unpack["):
        return {}
    kind = resolved(parameter.function.modules_collection[annotation.slice.canonical_path])
    return {
        name: member.annotation
        for owner in (kind, *kind.mro())
        for name, member in owner.members.items()
    }


def docstring(thing: Any, function: griffe.Function | None = None) -> Blocks:
    sections = thing.docstring.parse("google", warnings=False) if thing.docstring else []
    described = {
        each.name: each.description
        for section in sections
        if section.kind.value == "parameters"
        for each in section.value
    }
    listing = titled("Arguments", arguments(described, function))
    for section in sections:
        match section.kind.value:
            case "text":
                yield from paragraphs(section.value)
            case "parameters" | "raises" | "returns" | "yields" | "attributes" as kind:
                yield listing
                listing = ""
                if kind in ("returns", "yields"):
                    said = " ".join(each.description for each in section.value)
                    yield f"{kind.title()}: {one_line(said)}"
                elif kind != "parameters":
                    yield titled(
                        kind.title(),
                        (
                            entry(getattr(each, "name", each.annotation), [], each.description)
                            for each in section.value
                        ),
                    )
            case "admonition":
                yield f"{section.title}:"
                yield from paragraphs(section.value.description)
            case other:
                raise ValueError(f"{thing.path} has a section of {other}, which is not rendered")
    yield listing


def arguments(described: dict[str, str], function: griffe.Function | None) -> Blocks:
    """List the described arguments, and each key of `**options` that is described elsewhere."""
    parameters = parameters_of(function) if function else []
    keys = {name: kind for each in parameters for name, kind in unpacked(each).items()}
    rest = f"**{parameters[-1].name}" if keys else None
    for name, description in described.items():
        if name != rest:
            yield entry(name, [f"`{source_of(keys[name])}`" if name in keys else ""], description)
    if rest:
        said = described.get(rest, "")
        if unnamed := [f"`{key}`" for key in keys if key not in described]:
            complete = all(key in said for key in unnamed)
            said += "" if complete else f" The keys are {', '.join(unnamed)}."
        yield entry(rest, [], said)


# The commands


def commands_page() -> Blocks:
    groups = defaultdict(dict)
    for name, command in typer.main.get_command(app).commands.items():
        groups[command.rich_help_panel][f"onbeat {name}"] = command
    yield "# Commands and flags"
    yield "Each command also takes `--help`, and `onbeat --version` shows the version."
    yield "\n".join(f"- {title}: {', '.join(map(link, each))}" for title, each in groups.items())
    for title, commands in groups.items():
        yield f"## {title}"
        for name, command in commands.items():
            yield from describe_command(name, command)


def describe_command(name: str, command: Any) -> Blocks:
    usage, panels = [name, "[OPTIONS]"], defaultdict(list)
    for each in command.params:
        if each.hidden:
            continue
        if each.param_type_name == "argument":
            words, panel = each.metavar or each.name.upper(), "Arguments"
            words = re.sub(r"[][]", "", words)
            usage.append(words if each.required else f"[{words}]")
        else:
            words = " / ".join([*each.opts, *each.secondary_opts])
            if each.metavar:
                words += f" {each.metavar}"
            elif isinstance(each.default, Enum):
                words += " " + "|".join(choice.value for choice in type(each.default))
            panel = each.rich_help_panel or "Options"
        panels[panel].append(entry(words, notes_on_flag(each), each.help))
    yield f"### `{name}`"
    yield fenced("text", " ".join(usage))
    yield from paragraphs(command.help)
    yield from paragraphs(command.epilog)
    for title in sorted(panels, key=lambda title: (title != "Arguments", title != "Options")):
        yield titled(title, panels[title])


def notes_on_flag(flag: Any) -> Blocks:
    default = flag.default.value if isinstance(flag.default, Enum) else flag.default
    if flag.required:
        yield "required"
    elif isinstance(flag.show_default, str):
        yield f"default {flag.show_default}"
    elif flag.show_default and default is not False and default not in (None, "", (), []):
        yield f"default `{default}`"
    if flag.envvar:
        yield f"or `${flag.envvar}`"


# The REST API


def routes_page(document: dict[str, Any]) -> Blocks:
    groups = defaultdict(list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            groups[operation["tags"][0]].append((f"{method.upper()} {path}", operation))
    yield "# REST routes"
    yield (
        "[The guide](../rest.md) explains tokens and paging. A console serves the document itself "
        "at `/api/v1/openapi.json`. Every route also takes `namespace` in its query, which is by "
        "default the console's own."
    )
    for tag, operations in groups.items():
        yield f"## {tag.capitalize()}"
        for title, operation in operations:
            yield from describe_route(title, operation)
    yield "## Errors"
    yield f"The body of an error is a {link('Problem')}."
    errors = document["components"]["responses"]
    yield "\n".join(entry(status, [], each["description"]) for status, each in errors.items())
    yield "## Schemas"
    for name, schema in sorted(document["components"]["schemas"].items()):
        # A page of records is shown where it is returned.
        if not name.startswith("Page_"):
            yield f"### `{name}`"
            # Some versions of msgspec leave a docstring indented.
            yield from paragraphs(inspect.cleandoc(schema.get("description", "")))
            yield "\n".join(
                value_entry(key, each, key in schema.get("required", ()))
                for key, each in schema.get("properties", {}).items()
            )


def describe_route(title: str, operation: dict[str, Any]) -> Blocks:
    yield f"### `{title}`"
    yield from paragraphs(operation["summary"])
    yield from paragraphs(operation.get("description"))
    query = (each for each in operation["parameters"] if each["in"] == "query")
    yield titled(
        "Query",
        (
            value_entry(each["name"], each["schema"], each["required"])
            for each in query
            if each["name"] != "namespace"
        ),
    )
    messages = {"Body": operation.get("requestBody"), "Reply": operation["responses"]["200"]}
    yield " ".join(
        f"{name}: {type_of(message['content']['application/json']['schema'])}."
        for name, message in messages.items()
        if message
    )


def value_entry(name: str, schema: dict[str, Any], required: bool) -> str:
    notes = [type_of(schema), "required" if required else ""]
    if "minimum" in schema and "maximum" in schema:
        notes.append(f"{schema['minimum']:,} to {schema['maximum']:,}")
    if (default := schema.get("default")) not in (None, "", [], {}):
        notes.append(f"default `{str(default).lower() if isinstance(default, bool) else default}`")
    described = (each.get("description") for each in (schema, *schema.get("anyOf", ())))
    return entry(name, notes, next(filter(None, described), None))


def type_of(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name.startswith("Page_"):
            item = name.removeprefix("Page_").strip("_")
            return f"a {link('Page', 'admin.md')} of {'strings' if item == 'str' else link(item)}"
        return link(name)
    if isinstance(schema.get("type"), list) and "enum" not in schema:
        return type_of({"anyOf": [schema | {"type": each} for each in schema["type"]]})
    if schema.get("type") == "null":
        return "null"
    if "anyOf" in schema:
        # Python orders a union as it first met it, which depends on its version.
        choices = sorted({type_of(each) for each in schema["anyOf"]})
        return " or ".join(sorted(choices, key=lambda each: each == "null"))
    if "enum" in schema:
        choices = sorted(f"`{each}`" for each in schema["enum"] if each is not None)
        return " or ".join(choices + ["null"] * (None in schema["enum"]))
    if schema.get("items"):
        return f"array of {type_of(schema['items'])}"
    return schema.get("format") or schema.get("type", "any JSON")


# The metrics


def series_page() -> Blocks:
    yield "# Metric series"
    yield "[Monitoring](../monitoring.md) explains how to scrape these series."
    yield "\n".join(
        entry(each.name + "_total" * (each.type == "counter"), [each.type], each.documentation)
        for each in Samples().families()
    )


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
