"""The optional arguments of `History.of`: impressions, context, labels and features."""

import pickle

import numpy as np
import pytest

from strategies import History, InputError


def test_history_options_survive_pickling():
    history = History.of(
        [0, 0, 1],
        [2, 2, 0],
        n_consumers=2,
        n_items=3,
        repeats=True,
        impressions={"consumers": 1, "items": [0, 2], "clicked": [True, False], "steps": [1, 3]},
        context={1: 2},
        item_labels=["a", "b", "c"],
        item_features=np.eye(3),
    )
    history = pickle.loads(pickle.dumps(history))
    assert history.counts.toarray().tolist() == [[0, 0, 2], [1, 0, 0]]
    assert history.step == 4
    assert history.context.tolist() == [-1, 2]
    assert history.item_labels[2] == "c"
    assert history.impressions.clicked.tolist() == [True, False]
    assert history.before(3).impressions.items.tolist() == [0]
    assert not history.eligibility.mask([1])[0, 2]
    assert not history.item_features.flags.writeable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"impressions": {"consumers": [0], "items": [3]}}, "from 0 to 2"),
        ({"impressions": {"consumers": [0], "item": [0]}}, "did you mean 'items'"),
        ({"impressions": {"consumers": [0, 1], "items": [0, 1, 2]}}, "one length"),
        ({"impressions": {"consumers": 0, "items": 0, "steps": [2, 1]}}, "oldest first"),
        ({"context": {2: 0}}, "from 0 to 1"),
        ({"item_features": [1, 2, 3]}, "2-D"),
        ({"consumer_labels": ["a"]}, "2 entries"),
    ],
)
def test_invalid_history_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        History.of([], [], n_consumers=2, n_items=3, **options)
