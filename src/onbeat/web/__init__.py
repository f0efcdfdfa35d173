"""The web console and the REST API, as one Starlette application.

`console` assembles it from the routes of `pages`, `rest`, `probes` and `access`. `tokens` and
`access` decide who may do what, and `redaction` what they see. It reads and writes through `Admin`.
This is the top layer, so it may import any other package.
"""

from importlib.util import find_spec

from onbeat._core.errors import missing_extra

for _library in ("starlette", "jinja2", "uvicorn"):
    if not find_spec(_library):
        raise missing_extra(f"the console needs {_library}", "web")

from onbeat.web.console import Console  # noqa: E402

__all__ = ["Console"]
