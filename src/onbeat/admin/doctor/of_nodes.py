"""Findings about the nodes, and about having none."""

from collections.abc import Iterator

from onbeat.admin import health
from onbeat.admin.doctor import findings
from onbeat.admin.insights import FindingRecord
from onbeat.admin.overview import Survey
from onbeat.model.definitions import decode
from onbeat.model.durations import MINUTE, SECOND
from onbeat.model.names import node_name
from onbeat.model.records import Node, NodeDetails
from onbeat.policies.census import has_lease

_SKEW, _GRAVE_SKEW = 5 * SECOND, MINUTE


def of_nodes(survey: Survey, waiting: health.Waiting) -> Iterator[FindingRecord]:
    if not health.live_nodes(survey):
        yield _of_absence(survey, waiting)
    if pause := survey.census.controls.everything:
        cause = f"{pause.by} paused it {health.span(survey.now - pause.at)} ago"
        yield findings.ALL_PAUSED.found(None, "Everything is paused", cause)
    for node in sorted(survey.members.nodes, key=lambda node: node.id):
        if has_lease(node, survey.now):
            yield from _of_live_node(node)
        elif node.state == "alive":
            name = node_name(node.id)
            yield findings.NODE_SILENT.found(
                name,
                f"Node {name} has been silent for {health.span(survey.now - node.seen)}",
                "it has crashed, is frozen, or cannot reach the store",
            )


def _of_absence(survey: Survey, waiting: health.Waiting) -> FindingRecord:
    if seen := [node.seen for node in survey.members.nodes]:
        cause = f"the last one was seen {health.span(survey.now - max(seen))} ago"
    else:
        cause = "none has joined this namespace" + (" lately" if survey.jobs else "")
    has_work = bool(waiting) or any(each.following is not None for each in survey.jobs)
    return findings.NO_NODES.found(None, "No node is running", cause, error=has_work)


def _of_live_node(node: Node) -> Iterator[FindingRecord]:
    name = node_name(node.id)
    if stalled := decode(node.details, NodeDetails).stalled:
        yield findings.NODE_STALLED.found(
            name,
            f"Node {name} is alive, but not working",
            f"it renews its lease, but makes no progress in its {', '.join(stalled)}",
            error=True,
        )
    if (skew := abs(node.skew)) >= _SKEW:
        way = "ahead of" if node.skew > 0 else "behind"
        yield findings.CLOCK_SKEW.found(
            name,
            f"The clock of node {name} is {health.span(skew + SECOND // 2)} {way} the store's",
            "one of the two clocks is wrong; jobs follow the store's, "
            "but handlers, logs and locks with clock='client' follow the node's",
            error=skew >= _GRAVE_SKEW,
        )
