import copy

import numpy as np
import pytest

from strategies import Eligibility, History, InputError
from strategies.history import HistoryBuilder
from strategies.impressions import normalize_impression_columns


def make_builder(**options):
    return HistoryBuilder(1, "purchases", Eligibility(1, np.ones(2, bool)), **options)


def test_history_is_read_only_and_matrix_has_latest_rating():
    history = History.of([0, 0, 1], [1, 1, 0], [4, 1.5, 3], n_consumers=2, n_items=2)
    assert history.matrix.toarray().tolist() == [[0, 1.5], [3, 0]]
    assert history.since(2).ratings.tolist() == [3]
    for array in history.ratings, history.matrix.data, history.eligibility.on_sale:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_history_matrix_is_isolated_between_callers():
    history = History.of([0, 1], [1, 0], [4, 2], n_consumers=2, n_items=2)
    matrix = history.matrix
    matrix.data = matrix.data - 3
    assert history.matrix.data.tolist() == [4, 2]
    with pytest.raises(ValueError, match="read-only"):
        history.matrix.data[0] = 0


def test_history_rejects_ids_out_of_range():
    with pytest.raises(InputError, match="item ids must be from 0 to 1, got 2"):
        History.of([0], [2], n_consumers=1, n_items=2)


def test_missing_attribute_error_names_scenario_key():
    attributes = History.of([], [], n_consumers=1, n_items=1).attributes
    with pytest.raises(KeyError, match=r"set items\.public_categories=true"):
        attributes["category"]
    assert "category" not in attributes


def test_history_of_keeps_custom_attributes_and_future_launches():
    arrays = {"step": [3, 4], "launched": [0, 9]}
    history = History.of([], [], n_consumers=1, n_items=2, attributes=arrays)
    assert {name: array.tolist() for name, array in history.attributes.items()} == arrays


def test_builder_copies_attributes_and_hides_future_launches():
    builder = make_builder()
    price = np.array([5.0, 6.0])
    builder.set_attributes(2, price=price, stock=None, launched=np.array([2, 3]))
    price[0] = 0
    attributes = dict(builder.get_history(2).attributes)
    np.testing.assert_equal(attributes, {"price": [5, 6], "launched": [2, np.nan]})


def test_builder_reuses_history_until_it_changes():
    builder = make_builder()
    history = builder.get_history(2)
    assert builder.get_history(2) is history
    builder.append_purchases(np.array([0]), np.array([1]), None, 1)
    assert builder.get_history(2).items.tolist() == [1]
    assert len(history) == 0


def test_copied_history_has_impressions_only_if_they_were_loaded():
    columns = normalize_impression_columns({"consumers": 0, "items": [1, 0], "steps": [1, 2]})
    history = make_builder(impression_loader=lambda: columns).get_history(2)
    with pytest.raises(InputError, match=r"read history\.impressions once"):
        len(copy.deepcopy(history).impressions)
    assert history.impressions.items.tolist() == [1]
    assert copy.deepcopy(history).impressions.items.tolist() == [1]
