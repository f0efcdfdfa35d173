"""A batch's members, and how their successes are kept. All of this is a stored format.

A member is an ordinary run whose id has its batch's id and its *index*, which is its place among
the calls. So the members that are still live can be found by a range of ids, and no member has to
report that it ended without success. A success is appended to key-value entries, which outlast the
history. Many members share each entry, so that a batch of outcomes writes only a few.
"""

from collections import defaultdict
from collections.abc import Iterable
from random import Random

import msgspec

from onbeat._core.records import KvEntry, Run, new_run_id

BATCH_ID_LENGTH = 21
MOST_MEMBERS = 100_000_000

# Each key begins with the id of the run or the batch that owns the entry, and a slash.
RESULTS_BUCKET, VALUES_BUCKET = "results", "values"
# How many members share an entry of results, which has a line for each success.
MEMBERS_IN_A_CHUNK = 256
# How many share a tally, which has a character for each success, and so is quick to count.
MEMBERS_IN_A_TALLY = 4096
# A longer result has an entry of its own, or each append would rewrite megabytes.
_LONGEST_INLINE_RESULT = 200
# What a line has in place of a result: a pointer to that entry, or the start of why there is none.
STORED_APART, NOT_KEPT = "@", "!"


def new_batch_id(now: int, random: Random) -> str:
    return new_run_id(now, random)[:BATCH_ID_LENGTH]


def member_id(batch: str, index: int) -> str:
    return f"{batch}-{index:07x}"


def batch_of(run_id: str) -> str | None:
    """The id of the batch that has this run as a member, if any."""
    return run_id[:BATCH_ID_LENGTH] if run_id.find("-") == BATCH_ID_LENGTH else None


def index_of(member: str) -> int:
    return int(member[BATCH_ID_LENGTH + 1 :], 16)


def chunk_key(batch: str, index: int) -> str:
    """The key in `RESULTS_BUCKET` of the entry that has this member's line."""
    return f"{batch}/{index // MEMBERS_IN_A_CHUNK:05x}"


def tally_prefix(batch: str) -> str:
    return f"{batch}/+"


def tally_key(batch: str, index: int) -> str:
    return f"{tally_prefix(batch)}{index // MEMBERS_IN_A_TALLY:04x}"


def result_key(batch: str, index: int) -> str:
    """The key in `VALUES_BUCKET` of a result that is `STORED_APART`."""
    return f"{batch}/{index:07x}"


def appends_for(outcomes: Iterable[Run]) -> list[KvEntry]:
    """The text that `Store.complete` appends to each entry, if it accepts these outcomes."""
    lines: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    entries = []
    for run in [each for each in outcomes if "-" in each.id and each.state == "succeeded"]:
        batch, _, digits = run.id.partition("-")
        if len(batch) != BATCH_ID_LENGTH:
            continue
        index, result = int(digits, 16), run.result or ""
        if run.reason:
            result = NOT_KEPT + msgspec.json.encode(run.reason).decode()
        elif len(result) > _LONGEST_INLINE_RESULT or "\n" in result:
            entries.append(KvEntry(VALUES_BUCKET, result_key(batch, index), result))
            result = STORED_APART
        lines[batch, index // MEMBERS_IN_A_CHUNK].append(f"{index}\t{run.job}\t{result}\n")
    tallies: defaultdict[str, str] = defaultdict(str)
    for (batch, chunk), added in lines.items():
        first = chunk * MEMBERS_IN_A_CHUNK
        entries.append(KvEntry(RESULTS_BUCKET, chunk_key(batch, first), "".join(added)))
        tallies[tally_key(batch, first)] += "." * len(added)
    return entries + [KvEntry(RESULTS_BUCKET, key, text) for key, text in tallies.items()]


def read_chunk(text: str) -> list[tuple[int, str, str]]:
    """The index, the job and the result of each success in an entry, in order of index."""
    fields = (line.split("\t", 2) for line in text.split("\n") if line)
    return sorted((int(index), job, result) for index, job, result in fields)
