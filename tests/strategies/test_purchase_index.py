"""`History.get_sequences`, which the purchase index serves."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from market.simulation.histories import HistoryReplay
from strategies import Eligibility, History, InputError
from strategies._kernels.sparse_rows import AppendableSparseRows
from strategies.history import HistoryBuilder
from tests.support import load_small_scenario

purchase_batches = st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5))), max_size=5)


def assert_sequences_match_scan(history, consumers, length):
    expected = [
        ([-1] * length + history.items[history.consumers == consumer].tolist())[-length:]
        for consumer in consumers
    ]
    assert history.get_sequences(consumers, length).tolist() == expected


def test_sequences_are_oldest_first_and_padded_on_left():
    history = History.of([0, 1, 0, 0], [3, 2, 1, 0], n_consumers=3, n_items=4)
    assert history.get_sequences([1, 0, 2], 2).tolist() == [[-1, 2], [1, 0], [-1, -1]]
    assert history.get_sequences([], 2).shape == (0, 2)


@given(purchase_batches, st.integers(1, 6), st.integers(0, 8))
def test_sequences_match_scan_in_slices_and_copies(batches, length, offset):
    builder = HistoryBuilder(4, "purchases", Eligibility(4, np.ones(6, bool)))
    histories = []
    for step, batch in enumerate(batches):
        builder.append_purchases(*np.array(batch, np.int64).reshape(-1, 2).T, None, step)
        history = builder.get_history(step + 1)
        histories += [history.head(offset), history, history.since(offset)]
        for view in histories:
            assert_sequences_match_scan(view, [3, 0, 1, 0], length)
        builder = pickle.loads(pickle.dumps(builder)) if step == 2 else builder


def test_sequences_index_each_purchase_once(monkeypatch):
    inserted_counts = []
    insert = AppendableSparseRows.insert

    def count_and_insert(self, rows, *columns):
        inserted_counts.append(len(rows))
        return insert(self, rows, *columns)

    monkeypatch.setattr(AppendableSparseRows, "insert", count_and_insert)
    builder = HistoryBuilder(2, "purchases", Eligibility(2, np.ones(2, bool)))
    for step in range(5):
        builder.append_purchases(np.arange(2), np.arange(2), None, step)
        builder.get_history(step + 1).get_sequences([0], 3)
        builder.get_history(step + 1).before(step).get_sequences([0], 3)
    assert sum(inserted_counts) == 10


def test_sequences_are_identical_live_in_fork_and_in_replay():
    simulation = market.Simulation(load_small_scenario("storefront", consumers__count=200))
    consumers = np.arange(200)
    simulation.run(until=2)
    simulation.history.get_sequences(consumers, 4)
    fork = simulation.fork()
    fork.run(until=5)
    simulation.run(until=5)
    live = simulation.history.get_sequences(consumers, 4)
    assert_sequences_match_scan(simulation.history, consumers, 4)
    assert (live[:, -2] >= 0).any()
    replay = HistoryReplay(simulation.run()).advance_to(6)
    for history in fork.history, replay:
        np.testing.assert_array_equal(history.get_sequences(consumers, 4), live)


@pytest.mark.parametrize(
    ("consumers", "length", "message"),
    [
        ([-1], 2, "consumer ids must be from 0 to 1, got -1"),
        (0, 2, r"consumers must be 1-D, got shape \(\)"),
        ([0], -1, "length must be an integer >= 0, got -1"),
        ([0], 1.5, "length must be an integer >= 0, got 1.5"),
    ],
)
def test_sequences_reject_invalid_arguments(consumers, length, message):
    with pytest.raises(InputError, match=message):
        History.of([0], [0], n_consumers=2, n_items=1).get_sequences(consumers, length)
