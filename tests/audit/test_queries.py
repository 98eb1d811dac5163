import random
from datetime import UTC, datetime, timedelta

import pytest

from governance.audit import queries
from governance.errors import NotFoundError
from tests.audit.helpers import append_entries

START = datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC)
VALUES = {
    "decision": ["APPROVE", "REJECT"],
    "alarm": ["CLEAR", "ALARM"],
    "version": ["v1", "v2"],
    "fingerprint": ["f1", "f2"],
    "iteration": [0, 1],
}


@pytest.fixture
def stored_entries(log):
    rng, stored_entries = random.Random(1), [log.get(0)]
    for hour in range(30):
        log.clock = lambda hour=hour: START + timedelta(hours=hour)
        with log.transaction() as tx:
            for _ in range(5):
                payload = {name: rng.choice([*values, None]) for name, values in VALUES.items()}
                day = rng.randrange(1, 8)
                payload |= {
                    "scored_by": rng.choice(["v1", "v2", None]),
                    "fired": rng.sample(["r1", "r2"], rng.randrange(3)),
                    "state": rng.choice([None, {"seq": tx.next_seq}]),
                    "period": rng.choice([None, {"start": f"2026-01-0{day}", "end": f"2026-01-0{day + 2}"}]),
                }
                kind, actor, device = (
                    rng.choice("xyz"),
                    {"name": rng.choice("pq")},
                    rng.choice(["a", "b", None]),
                )
                stored_entries.append(tx.append(kind, payload, actor=actor, device=device))
    return stored_entries


def matches_filter(entry, name, value):
    predicates = {
        "kind": lambda: entry["kind"] in ([value] if isinstance(value, str) else value),
        "rule": lambda: value in entry.get("fired", []),
        "version": lambda: value in (entry.get("version"), entry.get("scored_by")),
        "actor": lambda: entry["actor"]["name"] == value,
        "since": lambda: datetime.fromisoformat(entry["time"]) >= value,
        "until": lambda: datetime.fromisoformat(entry["time"]) < value,
        "after": lambda: entry["seq"] > value,
        "before": lambda: entry["seq"] < value,
    }
    return predicates[name]() if name in predicates else entry.get(name) == value


def test_any_mix_of_filters_matches_a_full_scan(log, stored_entries, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_SIZE", 16)
    rng, times = random.Random(2), [START + timedelta(hours=hours) for hours in (-1, 5, 12.5, 29, 99)]
    choices = VALUES | {"device": "ab", "kind": ["x", ["y", "z"], []], "rule": ["r1", "r2"], "actor": "pq"}
    choices |= {"since": times, "until": times, "after": [-5, 0, 70, 10**30], "before": [0, 90, 10**30]}
    for _ in range(150):
        filters = {name: rng.choice(choices[name]) for name in rng.sample(sorted(choices), rng.randrange(5))}
        expected = [
            entry
            for entry in stored_entries
            if all(matches_filter(entry, *filter_item) for filter_item in filters.items())
        ]
        assert log.count(**filters) == len(expected), filters
        assert log.find_last(**filters) == (expected[-1] if expected else None)
        pagination = {"limit": rng.choice([None, 0, 3, 20]), "newest_first": rng.random() < 0.5}
        expected = expected[:: -1 if pagination["newest_first"] else 1][: pagination["limit"]]
        assert log.find(**filters, **pagination) == list(log.stream(**filters, **pagination)) == expected, (
            filters
        )


def test_a_state_is_that_of_the_latest_entry_with_one(log, stored_entries):
    expected = {
        entry["device"]: entry["state"] for entry in stored_entries if entry["device"] and entry["state"]
    }
    assert log.get_states() == expected == {"a": log.get_state("a"), "b": log.get_state("b")}
    assert log.get_state("c") is None


def test_batches_come_latest_period_first(log, stored_entries):
    batches = [entry for entry in stored_entries if entry["device"] == "a" and entry["period"]]
    batches.sort(key=lambda entry: (entry["period"]["end"], entry["seq"]), reverse=True)
    assert log.find_batches("a") == batches
    assert (
        log.find_batches("a", version="v1", limit=2)
        == [entry for entry in batches if entry["scored_by"] == "v1"][:2]
    )
    overlapping = [entry for entry in batches if entry["period"]["start"] in ("2026-01-03", "2026-01-04")]
    assert log.find_batches("a", starts_before="2026-01-05", ends_after="2026-01-04") == overlapping != []


def test_pick_keeps_the_shape_the_order_and_every_digit(log):
    figures = {"a.b": {"z": 0.1 + 0.2, "a": 1e-300}, 'q"[0]': {"x": None}, "é$": 1e22, "other": 1}
    append_entries(log, figures=figures, empty=None, scalar=1)
    pick = ["empty", "absent", ("scalar", "x"), ("state", "absent"), ("figures", "a.b"), ("figures", "é$")]
    actual = log.find_last(pick=pick)
    assert actual == {"seq": 1, "empty": None, "figures": {"a.b": figures["a.b"], "é$": 1e22}}
    assert list(actual["figures"]["a.b"]) == ["z", "a"]
    assert log.find_last(pick=[("figures", 'q"[0]', "x")]) == {"seq": 1, "figures": {'q"[0]': {"x": None}}}
    assert log.find_last(pick=[("figures", "a.b"), "figures"]) == {"seq": 1, "figures": figures}
    assert log.find_last(pick=[]) == {"seq": 1}


@pytest.mark.parametrize("seq", [-1, 1, 10**30])
def test_an_unknown_entry_is_not_found(sqlite_log, seq):
    with pytest.raises(NotFoundError, match="the last is 0"):
        sqlite_log.get(seq)
