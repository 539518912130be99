"""The commands on single runs, strategies and scenarios."""

from pathlib import Path
from typing import Annotated

import typer

import market
from market.cli import options
from market.cli.options import make_option
from market.cli.output import print_document, print_note
from market.formatting import escape_control_characters, format_table

SUMMARY_METRICS = ["precision", "utility", "slate_share", "fallback_share"]


def run_scenario(
    scenario: options.Scenario,
    strategy: Annotated[
        str | None,
        make_option(
            "S",
            "Such as user-cf,neighbors=15 or item-cf+user-cf@30 or my_file.py:Class. "
            "By default, the scenario's own.",
        ),
    ] = None,
    overrides: options.Overrides = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same run.")] = 0,
    out: options.NewLogDirectory = None,
) -> None:
    """Run a scenario and save its event log."""
    # First, because at the depth of the imports below, Numba's setup loop straddles two chunks of
    # CPython's frame stack, and maps and unmaps one of them on each of its calls.
    import numba  # noqa: F401

    from market.experiments.comparison.analysis import StudyAnalysis
    from market.measures.compute import get_default_metrics
    from market.progress import show_progress_bar
    from market.reporting.study_summary import summarize_run
    from market.simulation.run_config import build_final_run_config

    name = Path(scenario).stem
    out = out or options.choose_log_directory(name, strategy or "", f"seed{seed}")
    config = build_final_run_config(scenario, strategy, options.parse_overrides(overrides))
    simulation = market.Simulation(config, seed=seed, out=out)
    try:
        with show_progress_bar(name, simulation.scenario.steps) as update_bar:
            log = simulation.run(on_step=update_bar)
    except BaseException as error:
        note = f"The steps that finished are in {out}, marked incomplete."
        error.add_note(note)
        if isinstance(error, KeyboardInterrupt):
            print_note(f"Interrupted. {note}")
        raise
    summary = summarize_run(StudyAnalysis.from_log(log, get_default_metrics(log, SUMMARY_METRICS)))
    print(escape_control_characters(summary.title), summary.subtitle, sep="\n", end="\n\n")
    print_document(summary)
    print(f"\nThe log is in {out}")


def verify_run(
    directory: options.LogDirectory,
    strategy: Annotated[
        str | None, make_option("S", "The run's strategy again, if it was your own code.")
    ] = None,
    scenario: Annotated[
        str | None, make_option("FILE", "The run's fitted market, if it has moved.")
    ] = None,
) -> None:
    """Repeat a saved run, and report whether the events are identical. Exits with 1 if not."""
    verification = market.verify(directory, strategy, scenario=scenario)
    print(*map(escape_control_characters, str(verification).splitlines()), sep="\n")
    raise typer.Exit(0 if verification else 1)


def check_strategy(
    strategy: Annotated[
        str, typer.Argument(metavar="S", help="Such as my_file.py:Class or user-cf,neighbors=15.")
    ],
    examples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Generated runs for each check. By default, 100."),
    ] = None,
    scenario: Annotated[
        str | None,
        make_option(
            "SCENARIO",
            "Use this market's items and consumers, for a model that is tied to them.",
            "--scenario",
        ),
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Run the conformance checks on a strategy. Exits with 1 if any fails."""
    from strategies.testing.checks import DEFAULT_EXAMPLES, checks_for, run_checks

    values = options.parse_overrides(overrides)
    history = None
    if scenario:
        history = market.Simulation(market.load_scenario(scenario, values), "none").history
    elif values:
        raise market.InputError("--set changes a scenario, so it needs --scenario")
    checks = checks_for(strategy, examples=examples or DEFAULT_EXAMPLES, catalogue=history)
    results = []
    for check, failure in run_checks(checks):
        print(f"{'FAILED' if failure else 'ok':8}{check.name}", flush=True)
        results.append(failure)
    failures = [failure for failure in results if failure]
    for failure in failures:
        print(f"\n{failure}")
    summary = f"\n{len(results) - len(failures)} passed, {len(failures)} failed"
    if skipped_count := len(checks) - len(results):
        summary += f", {skipped_count} not run until that is fixed"
    print(summary)
    if failures:
        raise typer.Exit(1)
    if not checks[0].has_nonempty_slate():
        print("But it offered no item in any generated run, so these checks say little about it.")


def list_strategies() -> None:
    """List the registered strategies, with their parameters."""
    import attrs

    from strategies.registry import REQUIRED, available
    from strategies.spec import ServingOptions, format_value

    def format_parameters(defaults: dict[str, object]) -> str:
        return ", ".join(
            f"{name} (required)" if default is REQUIRED else f"{name}={format_value(default)}"
            for name, default in defaults.items()
        )

    for info in available():
        if info.problem:
            print(f"{info.name}\n    unavailable: {info.problem}")
            continue
        print(f"{info.name}  ({info.package})\n    {info.description}")
        if info.parameters:
            print(f"    {format_parameters(info.parameters)}")
    print("\nAny strategy also takes", format_parameters(attrs.asdict(ServingOptions())))


def list_scenarios(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print its TOML.")] = None,
) -> None:
    """List the installed scenarios, or print one to start your own from."""
    if name:
        print(market.scenario_text(name), end="")
    else:
        print(format_table(["scenario", "description"], market.scenarios().items()))
