"""The structure that terminal output and HTML reports share, and its rendering as text."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Self

import attrs

from market.formatting import MISSING, escape_control_characters, format_table

MAX_TEXT_WIDTH = 100


@attrs.frozen
class Table:
    """Rows of values, which each renderer formats with `format_cell`."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    @classmethod
    def from_records(cls, records: Iterable[dict[str, Any]]) -> Self:
        """Build a table from one dict per row, omitting the columns that are entirely empty."""
        records = list(records)
        header = [
            name
            for name in dict.fromkeys(name for record in records for name in record)
            if any(record.get(name) not in (None, "", MISSING) for record in records)
        ]
        return cls(header, [[record.get(name) for name in header] for record in records])


@attrs.frozen
class Explanation:
    """A paragraph on how to read a section. Only the HTML report shows it."""

    text: str


@attrs.frozen
class Listing:
    """Preformatted text, which the HTML report shows collapsed."""

    title: str
    text: str


@attrs.frozen
class Section:
    """A part of a document.

    Attributes:
        heading: The heading, or an empty string for none.
        parts: Paragraphs as strings, tables, explanations, listings, and Altair charts or their
            Vega-Lite specifications. Text output has the first two only.
    """

    heading: str
    parts: list[Any]


@attrs.frozen(kw_only=True)
class Document:
    """A result, ready to render.

    Attributes:
        title: The report's title.
        subtitle: The size of the result.
        headlines: The paragraphs that give the answer.
        remarks: The paragraphs that qualify it.
        warnings: What makes the result unreliable, such as a poor fit.
        sections: The tables and charts.
    """

    title: str
    subtitle: str = ""
    headlines: list[str] = attrs.field(factory=list)
    remarks: list[str] = attrs.field(factory=list)
    warnings: list[str] = attrs.field(factory=list)
    sections: list[Section] = attrs.field(factory=list)

    def extend(self, sections: Iterable[Section], *, remarks: Iterable[str] = ()) -> Self:
        """Return a copy with more sections and remarks."""
        return attrs.evolve(
            self, sections=[*self.sections, *sections], remarks=[*self.remarks, *remarks]
        )


def render_text(document: Document) -> str:
    """Render the sections and then the answer, which is what stays visible in a terminal."""
    blocks = []
    for section in document.sections:
        texts = [
            wrap_paragraph(part) if isinstance(part, str) else format_table(part.header, part.rows)
            for part in section.parts
            if isinstance(part, str | Table)
        ]
        if texts and section.heading:
            heading = section.heading if section.heading.endswith(".") else f"{section.heading}:"
            texts[0] = f"{wrap_paragraph(heading)}\n{texts[0]}"
        blocks += texts
    blocks += map(wrap_paragraph, document.warnings)
    if answer := document.headlines + document.remarks:
        blocks.append("\n".join(map(wrap_paragraph, answer)))
    return "\n\n".join(blocks)


def wrap_paragraph(paragraph: str) -> str:
    """Escape a paragraph and wrap it to the terminal. In a pipe, lines stay whole for searching."""
    lines = map(escape_control_characters, paragraph.split("\n"))
    if sys.stdout.isatty():
        width = min(MAX_TEXT_WIDTH, shutil.get_terminal_size().columns)
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = map(wrapper.fill, lines)
    return "\n".join(lines)
