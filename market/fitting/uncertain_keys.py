"""The keys of a fitted market that orders cannot determine, with their values and ranges.

docs/guides/fitting.md gives the source of each range.
"""

from typing import Any, NamedTuple

from market.model.choice.base import DEFAULT_CHANGE_SENSITIVITY
from market.model.fitted.interest import DEFAULT_NEIGHBOR_WEIGHT, DEFAULT_SELECTION


class UncertainKey(NamedTuple):
    """The value that `fit` writes unless it has an estimate, and the range that a study draws."""

    value: Any
    range: list[Any]
    meaning: str


UNCERTAIN_KEYS = {
    "taste.model": UncertainKey("factors", ["neighbors"], "the model of utility and of searches"),
    "taste.neighbor_weight": UncertainKey(
        DEFAULT_NEIGHBOR_WEIGHT, [0.0, 1.0], "the weight of item neighbors against factors"
    ),
    "taste.selection": UncertainKey(
        DEFAULT_SELECTION,
        [0.4, 0.8],
        "how far a liking follows from what was chosen, not from mean ratings",
    ),
    "items.margin": UncertainKey(0.3, [0.15, 0.5], "the share of each price that the shop keeps"),
    "consumers.browse_probability": UncertainKey(0.0, [], "the probability of a visit to browse"),
    "consumers.choice.price_sensitivity": UncertainKey(
        DEFAULT_CHANGE_SENSITIVITY, [1.2, 4.0], "how strongly sales respond to a change of price"
    ),
    "consumers.choice.influence": UncertainKey(0.4, [0.1, 0.7], "the strength of the slate"),
    "consumers.choice.attention": UncertainKey(
        10.0, [], "the typical items that the catalog counts as, against an offer"
    ),
    "consumers.choice.selectivity": UncertainKey(
        1.0, [0.6, 1.4], "how strongly the response to an offer depends on interest"
    ),
    "consumers.choice.position_bias": UncertainKey(
        0.5, [0.3, 0.7], "how much less the lower positions are examined"
    ),
    "consumers.choice.conversion": UncertainKey(
        0.1, [0.02, 0.18], "the probability of buying a clicked item"
    ),
    "consumers.choice.conversion_selectivity": UncertainKey(
        0.2, [0.0, 0.4], "how strongly that probability depends on interest"
    ),
    "consumers.choice.browsing": UncertainKey(
        0.0, [], "the conversion of a visitor who came to browse, relative to a buyer's"
    ),
    "consumers.choice.discovery": UncertainKey(
        0.5, [0.0, 1.0], "at 0 only reminders of earlier purchases sell, and at 1 only other items"
    ),
    "consumers.choice.displacement": UncertainKey(
        0.75, [0.6, 0.9], "the share of the slate's sales that displace other purchases"
    ),
    "consumers.choice.complementarity": UncertainKey(
        0.5, [0.0, 1.0], "how much less a complement displaces, on a product page or in the cart"
    ),
    "consumers.choice.substitution": UncertainKey(
        0.5, [0.2, 0.8], "the share of an item's lost demand that moves to other items"
    ),
}
# With `attention` at least this times the mean basket, a typical offer's odds stay well below 1.
ATTENTION_PER_BASKET_ITEM = 1.5
# The keys that mainly scale every strategy's gain.
SCALE_KEYS = {
    f"consumers.choice.{name}"
    for name in ("influence", "attention", "position_bias", "conversion", "displacement")
}
