"""The console's pages, which only read: their scripts make changes through the REST API.

`cluster`, `jobs` and `runs` gather each page's values, and `rendering` puts them into a template.
`charts` and `formatting` are pure helpers. These modules may import the rest of `onbeat.web`,
except for `console`, `serving` and `rest`.
"""

from starlette.routing import Route

from onbeat.web.pages import batches, cluster, jobs, runs
from onbeat.web.pages.rendering import error_page, login_page, page_route, worded_for

__all__ = ["ROUTES", "error_page", "worded_for"]

ROUTES = [
    Route("/login", login_page),
    page_route("/", cluster.overview),
    page_route("/nodes", cluster.nodes),
    page_route("/locks", cluster.locks),
    page_route("/audit", cluster.audit),
    page_route("/jobs", jobs.jobs),
    page_route("/job", jobs.job),
    page_route("/schedules", jobs.schedules),
    page_route("/editor", jobs.editor, role="operator"),
    page_route("/runs", runs.runs),
    page_route("/queue", runs.queue),
    page_route("/dead-letters", runs.dead_letters),
    page_route("/run", runs.run),
    page_route("/batches", batches.batches),
    page_route("/batch", batches.batch),
]
