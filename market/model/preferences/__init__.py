"""Tastes, which define the true utility of each item to each consumer."""

from market.model.preferences.category import CategoryTaste
from market.model.preferences.vector import VectorTaste

TASTES: dict[str, type] = {"vector": VectorTaste, "category": CategoryTaste}
