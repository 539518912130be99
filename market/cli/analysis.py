"""The commands that read saved results, or inspect strategies without saving any."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import market
from market.cli import options
from market.cli.options import make_option, make_source_argument
from market.cli.output import print_data, print_document, print_note
from market.formatting import format_table


def print_metrics(
    directory: options.LogDirectory,
    names: options.Metrics = None,
    breakdowns: Annotated[
        list[str] | None,
        make_option(
            "WHAT",
            "One of item, visit, age, placement, rank, seller, cohort, arm, consumer.",
            "--by",
        ),
    ] = None,
    window: options.Window = None,
    output_format: options.Format = "table",
) -> None:
    """Compute metrics from a log, by step and segment."""
    from market.log.schema import MANIFEST_FILE
    from market.measures.compute import get_unavailable_metrics

    if len(set(breakdowns or [])) > 1:
        raise market.InputError("give one --by at a time, since breakdowns cannot be combined")
    by = breakdowns[0] if breakdowns else None
    steps = options.parse_window(window)
    # Opening a log directly avoids importing the engine, which `open_results` needs.
    source = (
        market.read_log(directory)
        if (directory / MANIFEST_FILE).exists()
        else _open_study(directory)
    )
    if isinstance(source, market.Log):
        log = source
        table = market.metrics(log, names, by=by, window=steps)
        if log.manifest.kind == "import" and not names:
            for requirement, metrics in get_unavailable_metrics(log).items():
                print_note(f"Absent, as this history has no {requirement}: {', '.join(metrics)}")
    else:
        from market.experiments.comparison.study import get_analysis

        log = get_analysis(source).get_first_log()
        table = source.metrics(names, by=by, window=steps)
    if by == "rank" and len(log.manifest.placements) > 1:
        print_note("Each rank pools all kinds of page; --by placement tells them apart.")
    if output_format == "table":
        table = table.pivot("metric", values="value", maintain_order=True)
        print(format_table(table.columns, table.iter_rows()))
    else:
        print_data(table, output_format)


def print_events(
    directory: options.LogDirectory,
    consumer: Annotated[str | None, make_option("ID", "Only this consumer.")] = None,
    output_format: Annotated[Literal["console", "json"], typer.Option("--format")] = "console",
) -> None:
    """Print a log's events in order, one per line."""
    if output_format == "json":
        from market.log.events import iter_json_lines

        sys.stdout.writelines(iter_json_lines(directory, consumer))
    else:
        from market.cli.event_lines import iter_console_lines

        sys.stdout.writelines(iter_console_lines(directory, consumer, colors=sys.stdout.isatty()))


def write_report(
    directory: Annotated[Path, make_source_argument("The directory of a run or a study.")],
    metrics: options.Metrics = None,
    images: Annotated[
        Literal["png", "svg", "pdf"] | None,
        typer.Option(help="Also save each chart, in DIR/charts."),
    ] = None,
    brief: Annotated[
        bool, typer.Option("--brief", help="Write a study's decision on one page, DIR/brief.html.")
    ] = False,
    currency: Annotated[
        str | None, make_option("CODE", "The currency of a brief's amounts, such as GBP.")
    ] = None,
) -> None:
    """Write DIR/report.html, one file that works offline."""
    path = market.report(directory, metrics=metrics, images=images, brief=brief, currency=currency)
    print(f"The {path.stem} is {directory / path.name}")


def score_offline(
    source: Annotated[
        Path, make_source_argument("A run, an imported history or a fitted scenario.")
    ],
    strategies: Annotated[list[str], typer.Argument(metavar="S...", help="Strategies to score.")],
    k: Annotated[int, typer.Option(metavar="N", help="The items in a slate.")] = 10,
    overrides: options.Overrides = None,
) -> None:
    """Score strategies by how well they predict the last fifth of a history."""
    specs = options.parse_strategies(strategies)
    scores = market.offline(source, specs, k=k, values=options.parse_overrides(overrides))
    if not scores["reason"].count():
        scores = scores.drop("reason")
    print(format_table(scores.columns, scores.iter_rows()))


def print_slates(
    scenario: options.Scenario,
    strategies: Annotated[list[str], typer.Argument(metavar="S...", help="Strategies to show.")],
    consumer: Annotated[
        str | None, make_option("ID", "The shop's id of a consumer. By default, a typical one.")
    ] = None,
    step: Annotated[
        int | None,
        make_option("N", "The step to serve. By default 1 in a fitted market, or else the last."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the run.")] = 0,
    overrides: options.Overrides = None,
) -> None:
    """Print what each strategy would show a consumer, beside what they have bought."""
    from market.reporting.preview_summary import summarize_preview

    values = options.parse_overrides(overrides)
    specs = options.parse_strategies(strategies)
    preview = market.preview_slates(
        scenario, specs, consumer=consumer, step=step, seed=seed, values=values
    )
    print_document(summarize_preview(preview))


def _open_study(directory: Path) -> "market.Study":
    from market.experiments.loading import open_results

    results = open_results(directory)
    if not isinstance(results, market.Study):
        raise market.InputError(f"{directory} holds many logs; give one of the runs inside it")
    return results
