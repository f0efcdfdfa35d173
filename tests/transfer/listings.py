"""What a namespace holds, read without the operations that a transfer uses."""

from onbeat._core.batches import RESULTS_BUCKET, VALUES_BUCKET
from onbeat._core.limits import entry_keys, unique_keys
from onbeat._core.records import state_bucket
from onbeat.stores.protocols import all_jobs

BUCKETS = (
    *("changes", "crashes", "owner", "placement", "tallies", "activity", "history", "restore"),
    *("restore/journal", "batches", "batches/open", "batches/keys", RESULTS_BUCKET, VALUES_BUCKET),
)
ALL = 10**6


def listed(store, *, keys=()):
    """`keys` are the unique keys and the partitions whose limit entries are looked up."""
    catalog, names = store.catalog(), [job.name for job in all_jobs(store)]
    places = [(unique_keys(name), key) for name in names for key in keys]
    for partition in (None, *keys):
        places += [place for each in entry_keys(names, partition) for place in each]
    runs, before = {}, None
    while page := store.runs(None, None, before, 20_000):
        runs |= {run.id: run for run in page}
        before = page[-1].due, page[-1].id
    buckets = (*BUCKETS, *map(state_bucket, names))
    return {
        "manifests": {id_: dict(jobs) for id_, jobs in catalog.manifests.items()},
        "controls": catalog.controls,
        "jobs": {name: store.schedules(name, "", ALL) for name in names},
        "runs": runs,
        "entries": {bucket: store.kv_entries(bucket, "", ALL) for bucket in buckets},
        "limits": set(store.limit_entries(places)),
    }
