"""Collect an import's questions, and account for the rows and money that it drops.

Drop reasons, status outcomes and notes are stored verbatim in the manifest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import polars as pl

from market.data.options import ImportOptions
from market.formatting import format_count
from market.log.details import ParsingDetails
from strategies._utils.errors import InputError, make_unknown_name_error

# The outcomes of a row's status. The last three are also drop reasons.
STATUS_SALE = "sale"
STATUS_UNKNOWN = "unknown"
STATUS_CANCELLED = "cancelled order"
STATUS_RETURN = "cancellation"
STATUS_NOT_PURCHASED = "not a purchase"

# Drops for these reasons lose no sale, or were requested by the user.
_HARMLESS_REASONS = {
    *("above the header", "empty row", "header repeated", "also in another file", "sent twice"),
    *("part of another line", STATUS_NOT_PURCHASED, "not rated"),
    *("excluded code", "excluded consumer"),
}
# These reasons may apply to most rows only with --allow-drop. Each has the flag that avoids it.
_FLAG_BY_REASON = {
    "no consumer": "--consumer COL",
    "no item": "--item COL",
    "no time": "--time none",
    "no rating": "--rating none",
    "rated twice": "--rating none",
    "zero quantity": "--quantity COL",
    "negative price": "--total COL",
    STATUS_RETURN: "--quantity COL",
    STATUS_CANCELLED: "--keep-status STATUS",
}


class AmbiguousInputError(InputError):
    """The input has open questions. `flags` is the shell text of the first answer to each."""

    flags: str = ""


@attrs.define
class ImportReport:
    """What an import has asked, dropped and noted so far.

    Attributes:
        questions: The answers to each question. An answer maps flags to their meaning.
        previews: A few values of each column, by table name. They follow the questions.
        parsing: How the input was parsed, for the manifest.
        file_names: The names of the files, which the rows' column `file` indexes.
        column_names: The quoted name of each role's column, for messages.
        dropped_rows: The number of dropped rows, by reason.
        dropped_amounts: The money in dropped rows and units, by reason.
        text_dtype: The type of the rows' text, which takes far less memory than strings.
        amount_read: The money in all rows, before any was dropped.
        notes: Messages for the user.
    """

    questions: dict[str, dict[str, str]] = attrs.field(factory=dict)
    previews: dict[str, str] = attrs.field(factory=dict)
    parsing: ParsingDetails = attrs.field(
        factory=lambda: ParsingDetails(history=[], items=[], rows=0, times=None, statuses={})
    )
    file_names: list[str] = attrs.field(factory=list)
    column_names: dict[str, str] = attrs.field(factory=dict)
    dropped_rows: Counter[str] = attrs.field(factory=Counter)
    dropped_amounts: dict[str, float] = attrs.field(factory=lambda: defaultdict(float))
    text_dtype: pl.DataType = attrs.field(factory=lambda: pl.Categorical(pl.Categories.random()))
    amount_read: float = 0.0
    notes: list[str] = attrs.field(factory=list)

    def add_question(self, problem: str, answers: dict[str, str]) -> None:
        """Record a question. The caller assumes the first answer, so that later checks run too."""
        self.questions[problem] = answers

    @contextmanager
    def collect_questions(self) -> Iterator[None]:
        """Raise the block's questions as one error, with any `InputError` that ended the block."""
        try:
            yield
        except InputError as error:
            if not self.questions:
                raise
            raise self._make_error(f"\nWith the first answers, {error}") from None
        if self.questions:
            raise self._make_error()

    def drop_rows(
        self, rows: pl.DataFrame, reason: str, predicate: pl.Expr | pl.Series
    ) -> pl.DataFrame:
        """Remove the rows for which `predicate` is true, and record them and their `total`."""
        mask = rows.select(predicate).to_series().fill_null(False)
        if not mask.any():
            return rows
        self.dropped_rows[reason] += int(mask.sum())
        if rows.schema.get("total") == pl.Float64:
            self.dropped_amounts[reason] += float(rows["total"].filter(mask).sum())
        return rows.filter(~mask)

    def reduce_totals(self, rows: pl.DataFrame, reason: str, total: pl.Expr) -> pl.DataFrame:
        """Replace each row's `total`, and record the difference."""
        reduced = rows.with_columns(total=total)
        self.dropped_amounts[reason] += float((rows["total"] - reduced["total"]).sum())
        return reduced

    def require_rows(self, rows: pl.DataFrame) -> None:
        """Raise `InputError`, listing the drop reasons, if `rows` is empty."""
        if rows.is_empty():
            counts = (+self.dropped_rows).items()
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts)
            raise InputError(
                f"all rows were dropped ({reasons})" if reasons else "the input has no rows of data"
            )

    def check_drop_rates(self, kept_count: int, options: ImportOptions) -> None:
        """Ask about dropping most rows for one reason, which usually indicates a wrong column."""
        allowed_reasons = {value.replace("-", " ") for value in options.allow_drops}
        if unknown_reasons := sorted(allowed_reasons - {*_FLAG_BY_REASON}):
            raise make_unknown_name_error("reason", unknown_reasons[0], _FLAG_BY_REASON)
        if not self.column_names.keys() >= {*options.id_roles}:
            return  # the rows have placeholders for ids
        # An id column that the user specified is not a wrong guess.
        allowed_reasons |= {f"no {role}" for role in options.columns.keys() & {"consumer", "item"}}
        row_count = kept_count + sum(
            count for reason, count in self.dropped_rows.items() if reason not in _HARMLESS_REASONS
        )
        for reason, flag in _FLAG_BY_REASON.items():
            count = self.dropped_rows[reason]
            if count > max(2, row_count / 2) and reason not in allowed_reasons:
                self.add_question(
                    f"{count:,} of {row_count:,} rows would be dropped as {reason!r}",
                    {f"--allow-drop {reason.replace(' ', '-')}": "that is correct", flag: "not"},
                )

    def _make_error(self, remark: str = "") -> AmbiguousInputError:
        lines = [f"the import has {format_count(len(self.questions), 'question')}"]
        for number, (problem, answers) in enumerate(self.questions.items(), 1):
            lines.append(f"\n{number}. {problem}")
            lines += [f"     {flags}   if {meaning}" for flags, meaning in answers.items()]
        lines += [f"\nThe columns of {name}:\n{text}" for name, text in self.previews.items()]
        error = AmbiguousInputError("\n".join([*lines, remark]).rstrip())
        first_answers = (next(iter(answers)) for answers in self.questions.values())
        error.flags = " ".join(dict.fromkeys(first_answers))
        return error
