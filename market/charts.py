"""The report's charts, as Altair objects: they show in notebooks, and save as PNG, SVG or PDF."""

from market.reporting.charts import *  # noqa: F403
from market.reporting.charts import __all__ as __all__
