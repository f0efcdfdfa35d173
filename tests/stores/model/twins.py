"""A real store beside the memory store: each call goes to both, and the answers must agree."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import asdict, replace

from onbeat._core.records import Run
from onbeat.testing.store_contract.rig import Rig
from tests.stores.model.world import QUEUES


def _by_id(runs):
    return sorted(runs, key=lambda run: run.id)


def _certain(head):
    """An SQL store may keep a partition's later turns, which then show as upcoming."""
    return head if head.queue in ("plain", *QUEUES) else replace(head, upcoming=None)


# The answers whose order the protocol leaves open.
_IN_ANY_ORDER = {
    "running": _by_id,
    "complete": sorted,
    "retry": sorted,
    "expire": sorted,
    "expired": lambda expired: replace(expired, runs=_by_id(expired.runs)),
    "limit_entries": lambda entries: sorted(entries, key=repr),
    "fire": lambda fired: (sorted(fired.applied), sorted(fired.blocked)),
    # Each store weighs its records in its own way.
    "history_groups": lambda groups: [replace(each, bytes=0) for each in groups],
    "acquire_due": lambda taken: replace(taken, jobs=sorted(taken.jobs, key=repr)),
    "claim": lambda claimed: replace(
        claimed, runs=_by_id(claimed.runs), heads=sorted(map(_certain, claimed.heads), key=repr)
    ),
}


class Twins:
    """Callers see only the memory store's tokens, which are translated on the way."""

    def __init__(self, url):
        self._rig, self._model_rig = Rig(url), Rig("memory://")
        self.model = self._model_rig.store
        # Two clients, so that what one has written must reach the other through the server.
        self._clients = [self._rig.store, self._rig.open()]
        # By run id and the other store's token.
        self._real_tokens, self._model_tokens = {}, {}
        self.called = Counter()
        self.log = []

    @property
    def now(self):
        return self._rig.now

    def advance(self, millis):
        self.log.append(f"advance({millis})")
        self._rig.now = self._model_rig.now = self.now + millis

    def swap_clients(self):
        self._clients.reverse()

    def call(self, method, *arguments, instead=None):
        """Return the memory store's answer. `instead` is the real store's way to do the same."""
        self.called[method] += 1
        self.log.append(f"{method}{arguments!r}")
        expected = getattr(self.model, method)(*arguments)
        client, translated = self._clients[0], _with_tokens(arguments, self._real_tokens)
        answer = instead(client, *translated) if instead else getattr(client, method)(*translated)
        if method == "claim":
            self._learn_tokens(expected.runs, answer.runs)
        normal = _IN_ANY_ORDER.get(method, lambda same: same)
        answer = _with_tokens(answer, self._model_tokens)
        assert normal(answer) == normal(expected), f"{method} differs from the memory store's"
        return expected

    def close(self):
        self._rig.close()

    def _learn_tokens(self, expected, claimed):
        highest = max(self._real_tokens.values(), default=0)
        assert all(run.token > highest for run in claimed), "a claim's token has not grown"
        for model, real in zip(_by_id(expected), _by_id(claimed), strict=False):
            self._real_tokens[model.id, model.token] = real.token
            self._model_tokens[real.id, real.token] = model.token


def _with_tokens(value, tokens):
    if isinstance(value, Run):
        return replace(value, token=tokens.get((value.id, value.token), value.token))
    if isinstance(value, Struct):
        return replace(value, **_with_tokens(asdict(value), tokens))
    if isinstance(value, dict):
        return {key: _with_tokens(each, tokens) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_tokens(each, tokens) for each in value)
    return value
