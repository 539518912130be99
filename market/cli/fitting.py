"""The commands that fit a market to a history, and validate it."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import market
from market.cli import options
from market.cli.options import make_option, make_source_argument
from market.cli.output import print_data, print_document, print_note


def fit_market(
    directory: Annotated[Path, make_source_argument("A history from `recmarket import`.")],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A new .toml file. Its arrays go beside it, as .npz."),
    ] = Path("shop.toml"),
    step: Annotated[
        str | None,
        make_option(
            "LENGTH", "The real time in a step, such as 1d or 2w. By default, the import's."
        ),
    ] = None,
    lift: Annotated[
        str | None,
        make_option(
            "STRATEGY=SHARE",
            "What a strategy gained over no slate in a past A/B test, such as popular=0.02.",
        ),
    ] = None,
    exposures: Annotated[
        list[Path] | None,
        make_option("LOG", "Impressions, randomized ratings or a run, to fit the response from."),
    ] = None,
    growth: Annotated[
        float | None,
        make_option(
            "SHARE",
            "The growth in sales, such as 0.1, over the same period last year, or over the period "
            "before if the history is under a year long. By default, it is forecast.",
        ),
    ] = None,
) -> None:
    """Fit a simulated market to a real history, and check how well it fits."""
    from market.reporting.fit_summary import summarize_fit

    logs = [options.reject_data_file(log) for log in exposures or []]
    scenario = market.fit(directory, out, step=step, lift=lift, exposures=logs, growth=growth)
    check = market.fit_check(scenario)
    assert check is not None
    print_document(summarize_fit(check))
    print(f"\nThe market, fitted to the whole history, is in {out} and {out.with_suffix('.npz')}")
    strategies = "popular mf user-cf"
    print(f"Next: recmarket compare {shlex.quote(str(out))} {strategies} --out study")


def validate_market(
    scenario: Annotated[
        str,
        typer.Argument(metavar="SHOP", help="A fitted market.", callback=options.reject_history),
    ],
    log: Annotated[
        Path, make_source_argument("An experiment: randomized, or with propensities.", "LOG")
    ],
    strategies: Annotated[list[str], typer.Argument(metavar="S...", help="Strategies to order.")],
    k: Annotated[
        int | None, make_option("N", "The items in a slate. By default, the market's number.")
    ] = None,
    data_format: options.Format = "table",
    out: Annotated[
        Path | None,
        make_option("FILE", "The report. By default validation.html, or none with --format."),
    ] = None,
) -> None:
    """Check a fitted market and offline scores against a real randomized experiment."""
    from market.reporting.validation_summary import summarize_validation

    validation = market.validate_market(scenario, log, options.parse_strategies(strategies), k=k)
    summary = summarize_validation(validation)
    if data_format == "table":
        print_document(summary)
        print(f"\nThe report is {market.report(validation, out or 'validation.html')}")
        return
    print_data(validation.gains, data_format)
    for line in summary.warnings + summary.headlines:
        print_note(line)
    if out:
        market.report(validation, out)
