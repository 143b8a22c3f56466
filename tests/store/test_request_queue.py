import threading
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_unlearn import Store, UnlearnError
from tests.store.buckets import in_a_folder
from tests.store.building import erase, numbers, record_fit


@pytest.fixture
def store(place):
    store = Store(place, create=True)
    with store.journal.transaction():
        record_fit(store, "model", range(10))
    return store


@in_a_folder
@pytest.mark.parametrize(
    "typed",
    [
        *("2024-03-25", "2024/3/25", "20240325", " 25 March 2024 ", "March 25, 2024"),
        *("25th of mar 2024", "25/03/2024", "03/25/2024", "25.3.2024", "25-Mar-2024"),
        *("2024-03-25T23:30:00-08:00", "Mon, 25 Mar 2024 00:10:00 +0100", "2024-03-25 14:05"),
        *(date(2024, 3, 25), datetime(2024, 3, 25, 9)),
    ],
)
def test_dates_as_people_type_them(store, typed):
    request = store.record([1], received=typed)
    assert (request.received.date(), request.due.date()) == (date(2024, 3, 25), date(2024, 4, 25))
    assert request.overdue and Store(store.location).requests() == [request]


@in_a_folder
def test_a_year_comes_before_its_month_and_equal_parts_are_not_ambiguous(store):
    days = [
        store.record([1], received=t, ticket=t).received.date() for t in ("2024-03-04", "4/4/2024")
    ]
    assert days == [date(2024, 3, 4), date(2024, 4, 4)]
    assert store.record([2], received="today").received.date() == date.today()


@in_a_folder
@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("03/04/2024", "'03/04/2024', which is ambiguous: 4 March 2024 or 3 April 2024"),
        ("03.04.2024", "ambiguous"),
        ("12/11/10", "ambiguous"),
        ("March 2024", "lacks its day"),
        ("25 March", "lacks its day, month or year"),
        ("45376", "'45376', which"),
        ("2024-02-30", "'2024-02-30', which is not a date"),
        ("2024-25-03", "not a date"),
        ("soon", "not a date"),
        ("", "not a date"),
        (20240325, "not a date"),
        (str(date.today() + timedelta(2)), "in the future"),
        (datetime.now(UTC) + timedelta(2), "in the future"),
    ],
)
def test_other_dates_are_refused_by_name(store, typed, cause):
    with pytest.raises(UnlearnError, match=cause):
        store.record([1], received=typed)
    assert store.requests() == []


@in_a_folder
@pytest.mark.parametrize(
    ("received", "due"),
    [("2024-01-31", "2024-02-29"), ("2023-01-30", "2023-02-28"), ("2023-12-31", "2024-01-31")],
)
def test_a_month_ends_on_the_same_day_or_the_last(store, received, due):
    assert str(store.record([1], received=received).due.date()) == due


def test_the_deadline_can_be_set_and_extended(store):
    store.record([1], received="2024-01-10")
    erase(store, [1], "model", range(2, 10))
    waiting = store.record([2], received=date.today() - timedelta(45))
    assert waiting.overdue
    store.set_deadline(days=45)
    served, waiting = store.requests()
    assert served.due.date() == date(2024, 2, 10) and not served.overdue
    assert waiting.due.date() == date.today() and not waiting.overdue
    extended = store.extend(waiting, days=45, reason="ann@example.com has not answered")
    assert (extended.due - extended.received).days == 90
    assert Store(store.location).requests()[1].extensions == ["ann@example.com has not answered"]
    assert not any("ann@" in str(entry.payload) for entry in store.journal.ledger.entries())
    for number, options, message in [
        (2, {"days": 1, "reason": " "}, "says nothing"),
        (2, {"until": "2024-01-01", "reason": "r"}, "would not extend it"),
        (2, {"until": "2099-01-01", "days": 1, "reason": "r"}, "not both"),
        (2, {"days": 0, "reason": "r"}, "days=0"),
        (2, {"reason": "r"}, "months or in days"),
        (1, {"months": 2, "reason": "r"}, "is done"),
        (3, {"months": 2, "reason": "r"}, "no request 3"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            store.extend(number, **options)
    assert store.requests()[1] == extended


def test_the_same_ticket_and_ids_are_one_request(store):
    first = store.record([1, 2], ticket="007", received="2024-01-10")
    assert (first.status, first.ticket, first.outstanding) == ("pending", "007", ["model"])
    assert store.record(["2", 1, 1], ticket=" 007") == first
    others = [([1, 2], "7"), ([1], "007"), ([1, 2], None)]
    assert [store.record(ids, ticket=ticket).id for ids, ticket in others] == [2, 3, 4]
    store.cancel(first)
    assert store.record([1, 2], ticket="007").id == 5
    store.readmit([1], reason="Consent was renewed.")
    assert store.record([1, 2], ticket="007").id == 6
    assert len(store.erasures.all().barred) == 2
    for bad in ({}, {"ids": [1.5]}, {"ids": [1], "ticket": 1.5}):
        with pytest.raises(UnlearnError):
            store.record(**bad)


def test_recording_does_not_wait_for_a_retraining(store):
    with store.serving():
        thread = threading.Thread(target=lambda: Store(store.location).record([1]), daemon=True)
        thread.start()
        thread.join(20)
        assert len(store.requests()) == 1


NAMES = st.sets(st.integers(0, 11), max_size=3)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(st.tuples(NAMES, NAMES, st.booleans()), min_size=1, max_size=6))
def test_many_requests_at_once_are_each_as_by_itself(tmp_path_factory, steps):
    store = Store(tmp_path_factory.mktemp("store"), create=True)
    with store.journal.transaction():
        parent = record_fit(store, "parent", range(5))
        record_fit(store, "child", range(5, 8), parents=[parent.id])
        owners = store.registry.register("subject", [str(row // 2) for row in range(10)])
        store.registry.link(owners, numbers(store, range(10)))
        for ids, subjects, readmits in steps:
            if ids or subjects:
                store.record(ids, subjects)
                if readmits:
                    store.readmit(ids, subjects=subjects, reason="r")
                    record_fit(store, "later", range(10))
    for request in store.requests():
        record = store.records.requests[request.id]
        alone = store.erasures.of(record)
        assert request.samples == len(alone.samples)
        assert request.outstanding == [model.label for model in store.holders(alone, record)]
