"""Dynamics, which change the world between steps."""

from market.model.dynamics.intent import Intent
from market.model.dynamics.lifecycle import Arrivals, Churn, Launches, Retirements
from market.model.dynamics.preferences import Boredom, Drift
from market.model.dynamics.prices import Pricing, Promotion
from market.model.dynamics.season import Season
from market.model.dynamics.supply import Restocking, SellerExit, SellerLaunches

DYNAMICS: dict[str, type] = {
    "launches": Launches,
    "retirements": Retirements,
    "arrivals": Arrivals,
    "churn": Churn,
    "drift": Drift,
    "boredom": Boredom,
    "intent": Intent,
    "season": Season,
    "promotion": Promotion,
    "restocking": Restocking,
    "pricing": Pricing,
    "seller_exit": SellerExit,
    "seller_launches": SellerLaunches,
}
