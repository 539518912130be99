"""The schema of a log: its tables and its manifest. docs/reference/log.md describes both."""

from enum import StrEnum
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from market.log.details import LogDetails

FORMAT_VERSION = 3
MANIFEST_FILE = "run.json"

_INT = pl.Int32()
_FLOAT = pl.Float64()
_BOOL = pl.Boolean()
_STR = pl.String()

TABLES: dict[str, dict[str, pl.DataType]] = {
    "consumers": {
        "consumer": _INT,
        "label": _STR,
        "segment": _STR,
        "joined": _INT,
        "arm": _STR,
        "history_consumer": _INT,
    },
    "items": {
        "item": _INT,
        "label": _STR,
        "category": _STR,
        "launched": _INT,
        "price": _FLOAT,
        "margin": _FLOAT,
        "point": pl.List(_FLOAT),
        "seller": _STR,
    },
    "visits": {
        "step": _INT,
        "consumer": _INT,
        "strategy": _STR,
        "arm": _STR,
        "buying": _BOOL,
        "relevant_on_offer": _INT,
        "best_utility": _FLOAT,
        "pages": _INT,
        "purchases_without_slate": _INT,
        "revenue_without_slate": _FLOAT,
        "lost_sales": _INT,
        "reached_cart": _BOOL,
        "purchases_with_home_slate": _INT,
        "revenue_with_home_slate": _FLOAT,
    },
    "impressions": {
        "step": _INT,
        "consumer": _INT,
        "rank": _INT,
        "item": _INT,
        "fallback": _BOOL,
        "explored": _BOOL,
        "utility": _FLOAT,
        "relevant": _BOOL,
        "page": _INT,
        "placement": _STR,
        "context": _INT,
        "clicked": _BOOL,
        "propensity": _FLOAT,
        "marginal_propensity": _FLOAT,
        "team": _STR,
    },
    "purchases": {
        "step": _INT,
        "consumer": _INT,
        "item": _INT,
        "rating": _FLOAT,
        "utility": _FLOAT,
        "source": _STR,
        "quantity": _FLOAT,
        "price": _FLOAT,
        "prompted": _BOOL,
        "prior_step": _INT,
        "page": _INT,
    },
    "switches": {"step": _INT, "strategy": _STR, "arm": _STR},
    "changes": {"step": _INT, "change": _STR, "consumer": _INT, "item": _INT, "value": _FLOAT},
    "features": {"consumer": _INT, "item": _INT, "values": pl.List(_FLOAT)},
}
VISIT_TABLES = ("visits", "impressions", "purchases")  # each row belongs to a visit
VISIT_KEY = ("step", "consumer")  # the columns that identify a visit
VISIT_ITEM_KEY = (*VISIT_KEY, "item")  # joins a purchase to its impressions

ALL_SEGMENTS = "all"  # the segment of all consumers
SOURCES = ("organic", "recommended", "prior")
PLACEMENTS = ("home", "product", "cart")
BY_POSITION = "by position"  # `details["propensity"]` if propensities are marginal, not conditional


class ChangeType(StrEnum):
    """The built-in values of the column `change` in the table `changes`."""

    LAUNCHED = "launched"
    RETIRED = "retired"
    RESTOCKED = "restocked"  # a retired item is back on sale
    PRICE = "price"
    STOCK = "stock"  # units were delivered
    SOLD_OUT = "sold_out"
    APPEAL = "appeal"
    LEFT = "left"
    CAME_BACK = "came_back"
    TRAFFIC = "traffic"
    PURCHASE_PROBABILITY = "purchase_probability"
    INTEREST = "interest"
    TASTE = "taste"
    SELLER_LEFT = "seller_left"


@attrs.define(kw_only=True)
class Manifest:
    """A log's metadata, saved as `MANIFEST_FILE`.

    Attributes:
        format: The format version of the files.
        kind: "run" for a simulation, or "import" for real data.
        name: The name of the scenario or of the imported data.
        steps: The number of steps in the complete log.
        slate: The slate size on the home page, or 0 if the log has no slates.
        product_slate: The slate size on a product page, or 0 if the site has none.
        cart_slate: Likewise for the cart.
        has_clicks: Whether any consumer can click, even if there was no impression.
        launches_in_changes: Whether a dynamic launched items after the table `items` was written,
            so that their launch steps are only in the table `changes`.
        feedback: "ratings" or "purchases".
        objective: The name of the metric that studies rank strategies by.
        complete: Whether the log holds all `steps`.
        last_step: The last step that is fully written, or -1 if there is none. Step 0 holds the
            initial state and the prior purchases.
        error: Why the run stopped early, if it did.
        seed: The run's seed. None for an import.
        strategy: The spec of the run's schedule, or of each arm's. None for an import.
        strategies: Each strategy of the run, with its resolved parameters.
        scenario: The scenario as plain data, with defaults resolved.
        versions: The versions of recmarket and its libraries, by name.
        details: Further metadata, which depends on `kind`.
        checksums: The CRC-32 of each Parquet part, by table.
    """

    format: int = FORMAT_VERSION
    kind: str = "run"
    name: str
    steps: int
    slate: int
    product_slate: int = 0
    cart_slate: int = 0
    has_clicks: bool = False
    launches_in_changes: bool = False
    feedback: str
    objective: str
    complete: bool = False
    last_step: int = -1
    error: str | None = None
    seed: int | None = None
    strategy: str | None = None
    strategies: list[dict[str, Any]] = attrs.field(factory=list)
    scenario: dict[str, Any] = attrs.field(factory=dict)
    versions: dict[str, str] = attrs.field(factory=dict)
    details: LogDetails = attrs.field(factory=LogDetails)
    checksums: dict[str, list[int]] = attrs.field(factory=dict)

    @property
    def placements(self) -> list[str]:
        """The kinds of page that have a slate. The home page always counts."""
        sizes = 1, self.product_slate, self.cart_slate
        return [placement for placement, size in zip(PLACEMENTS, sizes, strict=True) if size]


def cast_to_schema(table: str, rows: pl.LazyFrame) -> pl.LazyFrame:
    """Cast `rows` to the schema of `table`. Missing columns are null, and extra ones come last."""
    schema = TABLES[table]
    present_columns = rows.collect_schema()
    columns = [
        (pl.col(name) if name in present_columns else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in schema.items()
    ]
    return rows.with_columns(columns).select(*schema, pl.exclude(list(schema)))


def fill_purchase_defaults(purchases: pl.LazyFrame, list_prices: pl.Series) -> pl.LazyFrame:
    """Cast `purchases` to their schema, with the defaults `quantity=1` and `list_prices[item]`."""
    return cast_to_schema("purchases", purchases).with_columns(
        pl.col("quantity").fill_null(1),
        pl.col("price").fill_null(pl.lit(list_prices).gather(pl.col("item"))),
    )


def get_part_path(directory: Path, table: str, index: int) -> Path:
    """Return the path of a table's Parquet part in the log `directory`."""
    return directory / table / f"{index:06}.parquet"
