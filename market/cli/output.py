"""What commands print. Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import typer

from market.formatting import escape_control_characters

if TYPE_CHECKING:
    import polars as pl

    from market.experiments.result import Experiment
    from market.experiments.tuning.result import Tuning
    from market.reporting.document import Document

MAX_LISTED_FAILURES = 20


def print_note(message: str) -> None:
    """Print one line to standard error."""
    print(escape_control_characters(message), file=sys.stderr)


def print_document(document: "Document") -> None:
    from market.reporting.document import render_text

    print(render_text(document))


def print_data(table: "pl.DataFrame", data_format: Literal["csv", "json"]) -> None:
    """Print a table for another program to read."""
    from market.log.files import to_csv

    sys.stdout.write(to_csv(table) if data_format == "csv" else table.write_json() + "\n")


def print_study_result(
    experiment: "Experiment[Any] | Tuning", summary: "Document", directory: Path
) -> None:
    """Print an experiment saved in `directory`, and exit with 1 if any of its runs failed."""
    print_document(summary)
    if experiment.reused:
        print_note(f"Runs reused from {directory}: {experiment.reused}")
    print_report_path(directory)
    exit_on_failures(experiment.failures)


def print_report_path(directory: Path) -> None:
    from market.experiments.storage import REPORT_FILE

    print(f"\nThe report is {directory / REPORT_FILE}")


def exit_on_failures(failures: list[str]) -> None:
    """List the failed runs and exit with 1, if there are any."""
    if failures:
        for failure in failures[:MAX_LISTED_FAILURES]:
            print_note(f"failed: {failure}")
        print_note("The same command with --resume repeats the failed runs, and keeps the others.")
        raise typer.Exit(1)


@contextmanager
def explain_interruption() -> Iterator[None]:
    """Say how to resume, if the enclosed experiment is interrupted."""
    try:
        yield
    except KeyboardInterrupt:
        print_note("Interrupted. Finished runs are kept; repeat the command with --resume.")
        raise
