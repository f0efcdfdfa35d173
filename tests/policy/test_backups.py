"""Which nodes are backups, when they look, and what makes them step in."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from onbeat._core.definitions import Controls, encode
from onbeat._core.operations import ClaimRequest, ClaimResult, Membership
from onbeat._core.placement import Placement
from onbeat._core.records import Node, NodeDetails, Run, node_name
from onbeat._policy.backups import LATE, Announcements, Turn, backup_turns, were_left_waiting
from onbeat._policy.stats import usual_pause

NOW = 100_000
SHARED = "window/0/0/light/threads"


def node(number, **details):
    """The higher its number, the newer it is."""
    text = encode(NodeDetails(**details))
    return Node(f"{number}/id", "manifest", 10_000, text, started=number, seen=NOW)


def turns_of(nodes, **controls):
    turns = backup_turns(Membership(NOW, nodes, []), Controls(**controls))
    return {int(node_name(node_id)): turn for (node_id, _), turn in turns.items()}


def test_four_nodes_have_no_backup():
    assert turns_of([node(number) for number in range(4)]) == {}


@given(st.permutations(range(7)))
def test_all_but_the_oldest_and_the_newest_have_a_turn_of_their_own(order):
    turns = turns_of([node(number) for number in order])
    assert turns == turns_of([node(number) for number in range(7)])
    assert turns.keys() == {1, 2, 3, 4, 5}
    assert sorted(turns.values()) == [Turn(place, 5) for place in range(5)]


def test_the_punctual_nodes_are_on_different_hosts():
    nodes = [node(number, host=host) for number, host in enumerate("aabbaa")]
    assert turns_of(nodes).keys() == {0, 1, 3, 4}


def test_nodes_that_started_together_leave_no_long_gap_when_they_fail():
    turns = turns_of([node(number) for number in range(34)])
    places = sorted(turn.place for number, turn in turns.items() if number <= 16)
    assert max(b - a for a, b in pairwise([*places, places[0] + 32])) <= 8


@pytest.mark.parametrize(
    ("fifth", "controls"),
    [
        (replace(node(2), manifest="another"), {}),
        (replace(node(2), state="dead"), {}),
        (replace(node(2), seen=NOW - 10_000), {}),
        (node(2, labels={"zone": "a"}), {}),
        (node(2, leaving=True), {}),
        (node(2, stalled=("planner",)), {}),
        (node(2), {"standby": {"2": None}}),
        (node(2), {"placements": {"job": Placement(require={"node": ("2",)})}}),
        (node(2), {"placements": {"job": Placement(prefer={"node": ("2",)})}}),
    ],
)
def test_a_node_that_cannot_stand_in_for_the_others_is_not_one_of_them(fifth, controls):
    four = [node(number) for number in (0, 1, 3, 4)]
    assert turns_of([*four, fifth], **controls) == {}
    assert turns_of([*four, fifth, node(5)], **controls).keys() == {1, 3, 4}


def test_each_group_of_alike_nodes_has_its_own_punctual_ones():
    nodes = [node(number, labels={"zone": "ab"[number % 2]}) for number in range(10)]
    assert turns_of(nodes).keys() == {2, 3, 4, 5, 6, 7}


@given(st.integers(3, 200), st.integers(0, 2**42))
def test_some_backup_looks_every_quarter_of_a_second_and_none_on_the_second(backups, now):
    looks = sorted(Turn(place, backups).next_look(now) for place in range(backups))
    assert now < looks[0] <= now + 250
    assert {b - a for a, b in pairwise(looks)} == {250}
    assert all(look % 1000 > LATE for look in looks)


@given(st.integers(3, 200), st.integers(0, 2**42), st.data())
def test_no_turn_is_further_off_than_the_longest(backups, now, data):
    turn = Turn(data.draw(st.integers(0, backups - 1)), backups)
    look = turn.next_look(now, 4000)
    assert now < look <= now + 4000
    assert turn.next_look(look, 4000) - look == min(backups * 250, 4000)


@pytest.mark.parametrize(
    ("seconds", "are_frequent"),
    [
        ([0, 1, 2], False),
        ([0, 1, 2, 3], True),
        ([0, 3, 6, 9], False),
        ([0, 1, 2, 3, 6], False),
        ([0, 1, 2, 3, 4, 3], False),
    ],
)
def test_windows_are_frequent_after_three_seconds_without_a_gap(seconds, are_frequent):
    heard = Announcements()
    for second in seconds:
        heard = heard.after(NOW + second * 1000)
    assert heard.are_frequent is are_frequent


@pytest.mark.parametrize(
    ("asked", "late_by", "expected"),
    [
        (ClaimRequest(SHARED, 2), LATE + 1, True),
        (ClaimRequest(SHARED, 2), LATE, False),
        (ClaimRequest(SHARED, 1), LATE + 1, False),
        (ClaimRequest("window/0/0/light/=job", 2, "job", 2), LATE + 1, False),
        (ClaimRequest("window:offered:0f/0/0/light/threads", 2), LATE + 1, False),
        (ClaimRequest("task/0/0/light/=job", 2), LATE + 1, False),
    ],
    ids=["late", "in time", "a burst", "limited", "offered", "a task"],
)
def test_only_a_late_window_that_any_node_could_take_was_left_waiting(asked, late_by, expected):
    run = Run("id", "job", 0, asked.queue, NOW - late_by)
    assert were_left_waiting([asked], ClaimResult(NOW, [run], [])) is expected
    assert not were_left_waiting([asked], ClaimResult(NOW, [], []))


def test_the_pause_between_writes_of_stats_follows_the_number_of_nodes():
    assert [usual_pause(nodes) for nodes in (0, 5, 12, 100)] == [5000, 5000, 12_000, 30_000]
