"""Conversion of earlier formats to the current one, on load. The files are never modified."""

from collections.abc import Callable
from typing import Any

import polars as pl

from market.log.schema import TABLES, Manifest, cast_to_schema, fill_purchase_defaults


def list_stored_tables(manifest: Manifest) -> list[str]:
    """Return the tables that a log of this format has files for. Any other is read as empty."""
    return [table for table in TABLES if table != "features" or manifest.format >= 3]


def get_former_strategy_defaults(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Return, by strategy, the defaults that have changed since the run of `manifest`."""
    if manifest.format >= 3:
        return {}
    curiosity = 4.0 if manifest.feedback == "ratings" else 0.02
    return {
        "popular": {"shrinkage": 0.0},
        "user-cf": {"target": "rating", "shrinkage": 0.0, "neighbors": 20},
        "item-cf": {"target": "rating", "shrinkage": 0.0, "smoothing": 0.0},
        "similar": {"target": "rating"},
        "blend": {"neighbors": 20},
        "ease": {"target": "rating"},
        "mf": {"target": "rating", "alpha": 10.0, "curiosity": curiosity},
    }


def migrate_manifest(fields: dict[str, Any]) -> None:
    """Update, in place, the parsed JSON of a manifest of any earlier format.

    `format` keeps its value, because `migrate_table` reads it.
    """
    if int(fields["format"]) == 1:
        migrate_scenario_table(fields["scenario"])
    if int(fields["format"]) < 3 and fields["scenario"]:
        _state_format_2_defaults(fields["scenario"])
    if "fit" in fields["details"]:  # a log of any format may be of a fitted market of format 1
        migrate_fit_check(fields["details"]["fit"])


def migrate_table(
    table: str, scan_files: Callable[[str], pl.LazyFrame], manifest: Manifest
) -> pl.LazyFrame:
    """Scan a table in the current format.

    In format 1, a visit had one page and no clicks, and a run's purchase was one unit at the list
    price.

    Args:
        table: The table's name.
        scan_files: Scans any table of the log in the format that it was written in.
        manifest: The log's manifest.
    """
    rows = scan_files(table)
    if manifest.format > 1:
        return cast_to_schema(table, rows) if manifest.format == 2 else rows
    if table == "purchases":
        list_prices = scan_files("items").select("price").collect().to_series()
        return fill_purchase_defaults(rows, list_prices)
    if table == "impressions":
        rows = rows.with_columns(page=1, placement=pl.lit("home"))
    if table == "visits" and manifest.kind == "run":
        rows = rows.with_columns(pages=1)
    return cast_to_schema(table, rows)


def migrate_scenario_table(scenario: dict[str, Any]) -> None:
    """Update, in place, the scenario that a log or a study of format 1 recorded.

    In that format, logit choice always forced the slate.
    """
    consumers = scenario.get("consumers", {})
    for group in consumers, *consumers.get("segments", {}).values():
        if group.get("choice", {}).get("kind") == "logit":
            group["choice"]["forced"] = True


def migrate_fit_check(check: dict[str, Any]) -> None:
    """Update, in place, the fit check of a fitted market of format 1. Any other is left as it is.

    It had one backtest, whose measures did not separate level from shape, and no naive forecast.
    """
    if "backtests" in check:
        return
    check["measures"] = [[*row, "overall", None, None, None] for row in check["measures"]]
    check |= {"backtests": [], "errors": [], "price_sensitivity": None}
    check.setdefault("starts", None)
    check.setdefault("step", None)


def _state_format_2_defaults(scenario: dict[str, Any]) -> None:
    """Set the keys whose defaults have changed since a run of format 1 or 2 left them unset."""
    scenario["site"].setdefault("fallback", "random")
    consumers = scenario["consumers"]
    for group in consumers, *consumers.get("segments", {}).values():
        choice = group.get("choice", {})
        if choice.get("kind") in ("logit", "clicks") and "price" in scenario["items"]:
            choice.setdefault("price_sensitivity", 1.0)
