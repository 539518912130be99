"""An override equals the same key in a file, however it is given."""

import copy
import json
import tempfile
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import market
from market.config.overrides import parse_assignment
from tests.generators import tables


def format_toml_value(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    entries = (f"{key} = {format_toml_value(entry)}" for key, entry in value.items())
    return "{" + ", ".join(entries) + "}"


def write_scenario(path, table):
    lines = (f"{key} = {format_toml_value(value)}" for key, value in table.items())
    path.write_text("\n".join(lines))


def iter_paths(table, prefix=()):
    for key, value in table.items():
        yield *prefix, key
        if isinstance(value, dict):
            yield from iter_paths(value, (*prefix, key))


@settings(max_examples=3 * settings().max_examples)
@given(tables, st.data())
def test_override_equals_same_key_in_file(table, data):
    # Dynamics, segments and arms are ordered, and an override appends one. A new `kind` clears
    # its table.
    movable_paths = [
        path
        for path in iter_paths(table)
        if path[-1] != "kind" and path[-2:-1] not in (("dynamics",), ("segments",), ("arms",))
    ]
    paths = data.draw(st.lists(st.sampled_from(movable_paths), min_size=1, max_size=3, unique=True))
    reduced_table = copy.deepcopy(table)
    overrides = {
        ".".join(path): reduce(getitem, path[:-1], reduced_table).pop(path[-1])
        for path in sorted(paths, key=len, reverse=True)
    }
    assignments = [
        f"{key}={value if isinstance(value, str) else format_toml_value(value)}"
        for key, value in overrides.items()
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "shop.toml")
        write_scenario(path, table)
        expected = market.load_scenario(path)
        write_scenario(path, reduced_table)
        assert market.load_scenario(path, dict(map(parse_assignment, assignments))) == expected
        assert market.load_scenario(path, overrides) == expected
        try:
            loaded = market.load_scenario(path)
        except market.InputError:  # the file is incomplete without the overrides
            return
        assert market.load_scenario(loaded, overrides) == expected


def test_table_without_kind_has_kind_of_default(tmp_path):
    path = tmp_path / "shop.toml"
    table = {"steps": 2, "items": {"count": 9}, "consumers": {"count": 9}}
    write_scenario(path, table)
    overrides = {"consumers.choice.search": 0.5, "items.price": 5, "taste.decay": 2}
    scenario = market.load_scenario(path, overrides)
    assert scenario.consumers.choice == market.LogitChoice(search=0.5)
    assert scenario.taste == market.VectorTaste(decay=2)
    table["items"]["price"] = 5
    table["consumers"]["choice"] = {"search": 0.5}
    write_scenario(path, table | {"taste": {"decay": 2}})
    assert market.load_scenario(path) == scenario


def test_false_removes_a_dynamic_even_if_its_keys_are_set():
    original = market.load_scenario("living-shop")
    assert market.load_scenario("living-shop", {"dynamics.churn": True}) == original
    overrides = {"dynamics.churn": False, "dynamics.churn.leave": 0.2}
    expected = {name: dynamic for name, dynamic in original.dynamics.items() if name != "churn"}
    assert market.load_scenario("living-shop", overrides).dynamics == expected


def test_false_removes_a_dynamic_from_an_incomplete_file(tmp_path):
    path = tmp_path / "shop.toml"
    table = {"items": {"count": 9}, "consumers": {"count": 9}, "dynamics": {"churn": {}}}
    write_scenario(path, table)
    assert market.load_scenario(path, {"steps": 2, "dynamics.churn": False}).dynamics == {}


@pytest.mark.parametrize("flag", [False, True])
def test_flag_for_an_absent_dynamic_is_rejected(flag):
    with pytest.raises(market.InputError, match=r"dynamics\.season: .* it has launches, "):
        market.load_scenario("living-shop", {"dynamics.season": flag})


def test_too_many_arrivals_are_reported_by_their_key():
    overrides = {"steps": 2, "consumers.segments.new.per_step": 50_000_000}
    message = r"consumers\.segments\.new\.per_step is 50,000,000, .* at most 50,000,000"
    with pytest.raises(market.InputError, match=message):
        market.run("feedback-loop", values=overrides)
