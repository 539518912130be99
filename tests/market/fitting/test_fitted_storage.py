"""The `.npz` file of a fitted market."""

import io
import pickle
import shutil
from itertools import product

import numpy as np
import pytest

import market
from market.config.serialization import from_table
from market.model.fitted.storage import compute_digest, to_arrays
from tests.support import SAVED_DIRECTORY, assert_same_events


@pytest.fixture
def scenario_path(shop_directory, tmp_path):
    """The path of a copy of `shop.toml`, beside a copy of its arrays."""
    for name in "shop.toml", "shop.npz":
        shutil.copy(shop_directory / name, tmp_path)
    return tmp_path / "shop.toml"


@pytest.mark.slow
def test_scenario_can_be_moved_and_pickled_with_its_arrays(shop, scenario_path):
    moved = market.load_scenario(scenario_path, {"steps": 12})
    log = market.run(moved)
    assert_same_events(log, market.run(shop))
    restored = from_table(log.manifest.scenario, log.manifest.details["source"])
    assert_same_events(log, market.run(restored))
    assert log.manifest.scenario["taste"]["digest"] in scenario_path.read_text()

    scenario_path.with_suffix(".npz").unlink()
    assert_same_events(log, market.run(pickle.loads(pickle.dumps(moved)), values={"steps": 12}))
    with pytest.raises(market.InputError, match=r"shop\.npz is missing"):
        market.load_scenario(scenario_path)


@pytest.mark.parametrize(
    ("changes", "update_digest", "message"),
    [
        ({"format": np.array(4)}, False, "upgrade recmarket"),
        ({"levels": np.ones(2)}, False, "but taste.digest is"),
        ({"levels": np.array([print], object)}, False, "damaged"),
        ({"factors.appeal": np.zeros(3)}, True, "damaged"),
        ({"factors.affinity.loyalty.owned": np.array([60])}, True, "damaged"),
        ({"neighbors.affinity.nearest": np.full((60, 50), 60)}, True, "damaged"),
    ],
)
def test_invalid_arrays_are_rejected(scenario_path, changes, update_digest, message):
    arrays_path = scenario_path.with_suffix(".npz")
    arrays = dict(np.load(io.BytesIO(arrays_path.read_bytes())))
    np.savez(arrays_path, **arrays | changes)
    if update_digest:
        digests = compute_digest(arrays), compute_digest(arrays | changes)
        scenario_path.write_text(scenario_path.read_text().replace(*digests))
    with pytest.raises(market.InputError, match=message):
        market.load_scenario(scenario_path)


def test_truncated_file_is_rejected(scenario_path):
    arrays_path = scenario_path.with_suffix(".npz")
    arrays_path.write_bytes(arrays_path.read_bytes()[:-100])
    with pytest.raises(market.InputError, match="damaged"):
        market.load_scenario(scenario_path)


def test_array_names_match_format_3(scenario_path):
    keys_by_prefix = {
        "record": "consumers items steps paid price",
        "activity": "purchase_probability dropout basket twins return_probability "
        "return_dropout first_basket return_basket",
        "units": "extra bulk",
        "calendar.arrivals": "week year adjustments",
        "calendar.traffic": "adjustments",  # it shares the cycles of the arrivals
        "calendar.basket": "week year adjustments",
        "factors": "appeal launch_appeal upmarket cuts",
        "factors.affinity": "consumer_base item_base consumer_points item_points",
        "factors.affinity.loyalty": "ends owned feeling",
        "interest": "consumer_offsets item_offsets",  # it shares its affinities' arrays
        "neighbors": "appeal launch_appeal upmarket cuts",
        "neighbors.affinity": "consumer_base item_base nearest similarity",
        "neighbors.affinity.loyalty": "ends owned feeling",
        "neighbors.affinity.profiles": "ends owned feeling",
    }
    for model, links in product(
        ["factors", "neighbors"], ["complements", "substitutes", "attraction"]
    ):
        keys_by_prefix[f"{model}.links.{links}"] = "ends owned feeling"
    names = {f"{prefix}.{key}" for prefix, keys in keys_by_prefix.items() for key in keys.split()}
    with np.load(scenario_path.with_suffix(".npz")) as arrays:
        assert arrays["format"] == 3
        assert set(arrays) == {"format", "outline", "levels", "launch_twins", *names}


def test_saved_format_3_round_trips_to_same_digest():
    taste = market.load_scenario(SAVED_DIRECTORY / "format-3/shop.toml").taste
    assert compute_digest(to_arrays(taste.parameters)) == taste.digest


@pytest.mark.slow
def test_format_1_keeps_its_arrays_and_has_no_calendar(tmp_path):
    directory = SAVED_DIRECTORY / "format-1"
    log = market.run(directory / "shop.toml")
    with np.load(directory / "shop.npz") as arrays:
        assert log.items["price"].to_list() == arrays["record.price"].tolist()
        expected_visits = 52 * arrays["activity.purchase_probability"].sum()
    assert len(log.visits) == pytest.approx(expected_visits, rel=0.15)
    assert set(log.purchases["quantity"]) == {1}
    assert log.changes.is_empty()
    check = market.fit_check(directory / "shop.toml")
    assert check.starts is None
    assert check.step == "1d"
    assert len(check.measures) > 0
    assert "repeat share" in market.report(log, tmp_path / "old.html").read_text()
