"""The tables, for building statements. The files in `migrations/` create them."""

from sqlalchemy import Boolean, ColumnElement, TableClause, column, literal_column, table

from onbeat.model.records import Job, Node, Run


def _table(name: str, *columns: str) -> TableClause:
    return table(
        f"onbeat_{name}",
        *(
            column(name, Boolean if name in ("failover", "dead_letter") else None)
            for name in columns
        ),
    )


def of_jobs(table: TableClause, *names: str) -> ColumnElement[bool]:
    """The runs of these jobs, with the condition that admits the index by job."""
    return table.c.job.in_(names) & (table.c.shards > literal_column("0"))


formats = _table("format", "version", "oldest_reader")
namespaces = _table("namespaces", "name", "revision")
nodes = _table("nodes", "namespace", *Node.__struct_fields__)
manifests = _table("manifests", "namespace", "id")
declarations = _table("declarations", "namespace", "manifest", "job", "definition")
jobs = _table("jobs", "namespace", *Job.__struct_fields__)
runs = _table("runs", "namespace", *Run.__struct_fields__)
history = _table("history", "namespace", *Run.__struct_fields__)
# For databases without sequences and notifications.
counters = _table("counters", "namespace", "name", "value")
