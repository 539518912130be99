"""Hypothesis strategies that generate scenarios, for property-based tests."""

import copy
import tomllib
from functools import reduce
from operator import getitem

from hypothesis import strategies as st

from market.config.ineffective_keys import find_ineffective_keys
from market.config.serialization import from_table
from tests.support import SAVED_DIRECTORY

FITTED_PATH = SAVED_DIRECTORY / "format-2" / "shop.toml"
FITTED_TABLE = tomllib.loads(FITTED_PATH.read_text())
FITTED_TABLE["taste"]["arrays"] = str(FITTED_PATH.with_suffix(".npz"))

probabilities = st.sampled_from([0.0, 0.3, 0.7, 1.0])

tastes = st.one_of(
    st.fixed_dictionaries(
        {
            "kind": st.just("vector"),
            "preferences": st.sampled_from(["uniform", "normal", "two-peak"]),
        },
        optional={"ratings": st.booleans(), "peak": st.just(0.8), "normal_variance": st.just(0.3)},
    ),
    st.fixed_dictionaries(
        {"kind": st.just("category"), "categories": st.integers(2, 4), "liked": st.integers(1, 2)}
    ),
)

click_choices = st.fixed_dictionaries(
    {
        "kind": st.just("clicks"),
        "examination": st.sampled_from(["position", "cascade"]),
        "threshold": st.sampled_from([0.0, 0.45]),
        "click": st.sampled_from([0.5, 1.0]),
    },
    optional={
        "search": probabilities,
        "displacement": probabilities,
        "position_bias": st.just(2),
        "perseverance": st.just(0.5),
        "go_on": st.just(1),
    },
)

logit_choices = st.fixed_dictionaries(
    {"kind": st.just("logit"), "influence": probabilities},
    optional={
        "taste": st.sampled_from([0, 5, 1000]),
        "position_bias": st.just(1),
        "price_sensitivity": st.just(2),
        "search": probabilities,
        "nothing": st.just(1),
        "forced": st.booleans(),
        "displacement": probabilities,
    },
)

offer_choices = st.fixed_dictionaries(
    {"kind": st.just("logit"), "forced": st.just(False), "attention": st.just(0.1)},
    optional={"conversion": st.just(0.7), "displacement": probabilities},
)

choices = st.one_of(
    st.just({"kind": "first"}),
    st.fixed_dictionaries(
        {"kind": st.just("weighted"), "taste": probabilities, "popularity": probabilities}
    ),
    logit_choices,
    click_choices,
)

consumer_keys = {
    "purchase_probability": probabilities,
    "browse_probability": probabilities,
    "choice": choices,
    "basket": st.sampled_from([1, 2.5]),
    "joins": st.integers(1, 4),
    "prior_ratings": st.integers(0, 3),
}

segments = st.dictionaries(
    st.sampled_from(["early", "late"]),
    st.fixed_dictionaries({"share": st.sampled_from([0.2, 0.5])}, optional=consumer_keys),
)

strategy_specs = st.sampled_from(
    [
        "random",
        "popular",
        "user-cf",
        "item-cf",
        "mf",
        "thompson",
        "oracle",
        "none",
        "popular,explore=0.5,refresh=2",
    ]
)

arm_designs = st.sampled_from(
    [
        {},
        {"history": "separate"},
        {"history": "separate", "separate_from": 2},
        {"interleaved": True},
        {"switchback": 2},
    ]
)

page_slates = st.fixed_dictionaries(
    {"slate": st.integers(1, 3)}, optional={"strategy": st.just("similar")}
)

exposure_types = st.sampled_from(["bought", "shown"])

# A run has 2 to 6 steps, so each of these schedules affects at most 4 consumers or items.
schedules = st.sampled_from(
    [{"rate": 0.5}, {"at": [2], "count": 1}, {"rate": 0.5, "at": [1], "count": 1}]
)

general_dynamics = {
    "launches": schedules,
    "retirements": schedules | st.fixed_dictionaries({"age": st.integers(1, 3)}),
    "arrivals": schedules,
    "churn": st.fixed_dictionaries(
        {"leave": probabilities, "slow": st.sampled_from([0, 0.5]), "recover": probabilities}
    ),
    "season": st.fixed_dictionaries(
        {"visits": st.sampled_from([[1, 0.5], [0, 1, 2], [1, 2]])}, optional={"length": st.just(2)}
    ),
    "drift": st.fixed_dictionaries({"rate": probabilities, "toward": exposure_types}),
    "boredom": st.fixed_dictionaries(
        {
            "strength": probabilities,
            "fade": probabilities,
            "of": exposure_types,
            "kinds": st.integers(1, 4),
        }
    ),
}

synthetic_dynamics = {
    "intent": st.fixed_dictionaries({"strength": probabilities, "follow_up": probabilities}),
}

category_dynamics = {
    "fashion": st.just({"kind": "season", "visits": [0.9], "category": 0, "appeal": [3, 0.5]}),
}

price_dynamics = {
    "promotion": st.fixed_dictionaries(
        {"discount": st.sampled_from([0, 0.3]), "share": probabilities},
        optional={"first": st.integers(1, 2), "last": st.just(2), "items": st.just([0])},
    ),
}

stock_dynamics = {
    "restocking": st.fixed_dictionaries(
        {"level": st.integers(2, 4)},
        optional={"every": st.just(2), "threshold": st.just(1), "lead_time": st.integers(0, 2)},
    ),
}

seller_dynamics = {
    "pricing": st.fixed_dictionaries({"period": st.integers(1, 2), "rate": probabilities}),
    "seller_exit": st.fixed_dictionaries(
        {"period": st.integers(1, 3), "minimum": st.sampled_from([0, 5])}
    ),
    "seller_launches": st.fixed_dictionaries(
        {"rate": st.sampled_from([0.5, 2]), "reserve": st.sampled_from([0.2, 0.4])}
    ),
}

price_keys = st.sampled_from([{"price": 10, "price_spread": 0.5}, {"price": 10}, {}])

synthetic_tables = st.fixed_dictionaries(
    {
        "steps": st.integers(2, 6),
        "items": st.fixed_dictionaries(
            {"count": st.integers(1, 12)},
            optional={"margin": st.just(0.5), "feature_noise": st.just(0.5)},
        ),
        "taste": tastes,
        "consumers": st.fixed_dictionaries(
            {"count": st.integers(1, 12)},
            optional=consumer_keys | {"segments": segments, "repeats": st.booleans()},
        ),
    }
)

sites = st.fixed_dictionaries(
    {"slate": st.integers(1, 4), "strategy": strategy_specs},
    optional={"fallback": st.sampled_from(["random", "popular"])},
)


def make_rare_flags(count):
    """Make a strategy for a flag that is true once in `count` draws, and shrinks to false."""
    return st.sampled_from([False] * (count - 1) + [True])


def list_groups(table):
    """Return the table `consumers` and that of each segment."""
    consumers = table["consumers"]
    return [consumers, *consumers.get("segments", {}).values()]


@st.composite
def generate_fitted_table(draw):
    table = copy.deepcopy(FITTED_TABLE)
    del table["sensitivity"], table["objective"]
    table["steps"] = draw(st.integers(2, 6))
    table["taste"]["model"] = draw(st.sampled_from(["factors", "neighbors"]))
    table["taste"]["launches"] = draw(st.sampled_from([0, 1]))
    consumers = table["consumers"]
    consumers["count"] = draw(st.sampled_from([15, 8, 20]))  # all, a sample, or with copies
    consumers["repeats"] = draw(st.booleans())
    consumers["choice"] = draw(st.just({"kind": "logit"}) | logit_choices)
    consumers["segments"]["new"]["per_step"] = draw(st.sampled_from([0, 1.5]))
    return table


@st.composite
def generate_static_table(draw):
    """Generate the table of a synthetic or a fitted market that has no dynamics."""
    if draw(make_rare_flags(4)):
        table = draw(generate_fitted_table())
    else:
        table = copy.deepcopy(draw(synthetic_tables))
        table["items"] |= draw(price_keys)
        if table["taste"]["kind"] == "category":
            table["items"]["public_categories"] = draw(st.booleans())
        elif draw(st.booleans()):
            table["consumers"]["feature_noise"] = 0.5
        if "price" not in table["items"]:
            for group in list_groups(table):
                group.get("choice", {}).pop("price_sensitivity", None)
    table["site"] = draw(sites)
    has_features = "feature_noise" in table["items"] and "feature_noise" in table["consumers"]
    if has_features and draw(st.booleans()):
        table["site"]["strategy"] = "linucb"
    return table


@st.composite
def generate_table(draw, *, require_stock=False):
    """Generate a scenario table with any dynamics, and enough consumers and items for them."""
    table = draw(generate_static_table())
    is_fitted = table["taste"]["kind"] == "fitted"
    has_prices = is_fitted or "price" in table["items"]
    if draw(st.booleans()):
        for group in list_groups(table):
            group["choice"] = draw(offer_choices if is_fitted else click_choices | offer_choices)
        placements = draw(st.sampled_from([["product"], ["product", "cart"], ["cart"]]))
        table["site"] |= {placement: draw(page_slates) for placement in placements}
        if draw(make_rare_flags(4)):
            table["site"]["placement"] = placements[-1]
    if draw(make_rare_flags(3)):
        table["site"]["arms"] = {name: {"strategy": draw(strategy_specs)} for name in "AB"}
        table["site"] |= draw(arm_designs)
    candidates = general_dynamics | (price_dynamics if has_prices else {})
    if not is_fitted:
        candidates |= synthetic_dynamics
    if table["taste"]["kind"] == "category":
        candidates |= category_dynamics
    if require_stock or draw(st.booleans()):
        table["items"]["stock"] = draw(st.sampled_from([1, 3, 0]))
        candidates |= stock_dynamics
    if draw(st.booleans()):
        if not is_fitted:  # which has its own sellers
            count = draw(st.integers(1, table["items"]["count"]))
            table["sellers"] = {"count": count, "specialised": draw(st.booleans())}
        candidates |= seller_dynamics
        if draw(st.booleans()):
            table["site"]["strategy"] = "fair,base=popular"
    if not has_prices:
        candidates.pop("pricing", None)
    names = draw(st.permutations([name for name in candidates if draw(st.booleans())]))
    table["dynamics"] = {
        name: dict(draw(candidates[name])) for name in names
    }  # two may be one object
    table = copy.deepcopy(table)  # `just` and `sampled_from` return the same objects each time
    if is_fitted:  # its items are named by label
        table["dynamics"].get("promotion", {}).pop("items", None)
    if {"launches", "retirements"} & {*names}:
        table["items"]["count"] += 8 if "seller_launches" in names else 4
    if "arrivals" in names:
        table["consumers"]["count"] += 4
        for group in list_groups(table):
            group.pop("joins", None)
    return table


def remove_ineffective_keys(table):
    """Return a copy of `table` without the keys that a run would reject for having no effect."""
    table = copy.deepcopy(table)
    for key, message in find_ineffective_keys(from_table(table)).items():
        if message:
            *path, name = key.split(".")
            section = reduce(getitem, path, table)
            del section[name]
            if name == "appeal":
                del section["category"]
            elif name == "visits":  # a season needs some factors
                del table["dynamics"][path[-1]]
    return table


tables = generate_table().map(remove_ineffective_keys)
static_scenarios = generate_static_table().map(remove_ineffective_keys).map(from_table)
scenarios = tables.map(from_table)
stocked_scenarios = generate_table(require_stock=True).map(remove_ineffective_keys).map(from_table)
seeds = st.integers(0, 1000)
