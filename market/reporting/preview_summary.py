"""The summary of a preview of slates."""

from typing import Any

from market.evaluation.preview import SlatePreview
from market.formatting import NumberText, format_count, format_number
from market.reporting.document import Document, Section, Table

MAX_LISTED_PURCHASES = 10


def summarize_preview(preview: SlatePreview) -> Document:
    """Summarize a preview, with a table of the latest purchases and one for each strategy."""
    title = f"Consumer {preview.consumer}"
    purchases = preview.purchases
    heading = f"{title} bought {format_count(len(purchases), 'item')} before step {preview.step}."
    if len(purchases) > MAX_LISTED_PURCHASES:
        heading += " The latest are"
    records = [
        _get_item_cells(row) | {"steps ago": preview.step - row["last_step"]}
        for row in purchases.head(MAX_LISTED_PURCHASES).iter_rows(named=True)
    ]
    sections = [
        Section(heading, [Table.from_records(records)]) if records else Section("", [heading])
    ]
    for label in preview.strategies:
        records = [
            {"rank": row["rank"], **_get_item_cells(row), "from": _get_origin(row)}
            for row in preview.slates.filter(strategy=label).iter_rows(named=True)
        ]
        sections.append(Section(label, [Table.from_records(records) if records else "(empty)"]))
    return Document(title=title, sections=sections)


def _get_item_cells(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "item": row["item"],
        "title": row["title"],
        "category": row["category"],
        "price": NumberText(format_number(row["price"], 2)),
        "times bought": row["purchase_count"] or None,
    }


def _get_origin(row: dict[str, Any]) -> str:
    return "fallback" if row["fallback"] else ""
