"""Notes that are written only if another is as it was read."""

from functools import partial

import pytest

from onbeat.model.records import Note
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import AWKWARD_TEXT, Rig, Rigged


class SwappingContract(Rigged):
    def test_a_swap_needs_exactly_the_guards_text(self, rig: Rig) -> None:
        rig.store.write_notes([Note("t", "guard", "á"), Note("u", "old", "text")])
        notes = [Note("t", "guard", AWKWARD_TEXT), Note("u", "old", None), Note("u", "new", "1")]
        for wrong in (None, "", "a", "Á", "á "):
            assert rig.store.swap_notes(Note("t", "guard", wrong), notes) is False
        assert (rig.notes("t"), rig.notes("u")) == ({"guard": "á"}, {"old": "text"})
        assert rig.store.swap_notes(Note("t", "guard", "á"), notes) is True
        assert (rig.notes("t"), rig.notes("u")) == ({"guard": AWKWARD_TEXT}, {"new": "1"})
        assert rig.store.swap_notes(notes[0], [Note("t", "guard", None)])
        assert rig.notes("t") == {}

    def test_an_absent_guard_is_not_an_empty_one(self, rig: Rig) -> None:
        absent, empty = Note("topic", "", None), Note("topic", "", "")
        assert not rig.store.swap_notes(empty, [empty])
        assert rig.notes("topic") == {}
        assert rig.store.swap_notes(absent, [empty])
        assert not rig.store.swap_notes(absent, [absent])
        assert rig.store.swap_notes(empty, [])
        assert rig.notes("topic") == {"": ""}
        assert rig.open(f"{rig.namespace}_other").swap_notes(absent, [])

    @pytest.mark.parametrize("text", [None, "text"])
    def test_a_guard_that_is_not_rewritten_stays(self, rig: Rig, text: str | None) -> None:
        guard = Note("topic", "guard", text)
        rig.store.write_notes([guard])
        before = rig.notes("topic")
        assert rig.store.swap_notes(guard, [Note("topic", "key", "1"), Note("topic", "key", "2")])
        assert rig.notes("topic") == before | {"key": "2"}

    @pytest.mark.parametrize("text", [None, "text"])
    def test_one_of_racing_swaps_wins(self, rig: Rig, text: str | None) -> None:
        guards = [Note(f"topic {number}", "guard", text) for number in range(5)]
        rig.store.write_notes(guards)

        def contend(name: str, store: Store) -> list[bool]:
            keys = ("a", "guard", name)
            return [store.swap_notes(g, [Note(g.topic, key, name) for key in keys]) for g in guards]

        names = "uvwxyz"
        won = rig.race([partial(contend, name) for name in names])
        for at, guard in enumerate(guards):
            (winner,) = [name for name, each in zip(names, won, strict=True) if each[at]]
            assert rig.notes(guard.topic) == dict.fromkeys(("a", "guard", winner), winner)

    def test_a_swap_may_carry_megabytes(self, rig: Rig) -> None:
        guard = Note("guards", "guard", "x" * 2**20)
        notes = [Note("topic", f"{number:04}", f"{number:04}" * 256) for number in range(1024)]
        assert rig.store.swap_notes(Note("guards", "guard", None), [guard])
        assert not rig.store.swap_notes(Note("guards", "guard", "x" * (2**20 - 1) + "y"), notes)
        assert rig.notes("topic") == {}
        assert rig.store.swap_notes(guard, notes)
        same = rig.store.notes("topic", "", 5000) == notes  # Spares pytest a diff of megabytes.
        assert same
