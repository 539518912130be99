"""The commands that run experiments."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import market
from market.cli import options, output
from market.cli.options import make_option, make_source_argument


def compare_strategies(
    scenario: options.Scenario,
    strategies: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LABEL=]S...", help="Strategies; the first is the baseline."),
    ] = None,
    overrides: options.Overrides = None,
    vary: Annotated[
        list[str] | None,
        make_option("KEY=V1,V2", "Sweep a scenario key, a parameter or a {placeholder}."),
    ] = None,
    seeds: options.Seeds = 10,
    objective: options.Objective = None,
    metrics: options.Metrics = None,
    window: options.Window = None,
    sensitivity: options.Sensitivity = True,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    fresh: options.Fresh = False,
    resume: options.Resume = False,
    out: options.StudyDirectory = None,
) -> None:
    """Compare strategies over seeds, and write a report."""
    from market.experiments.comparison.study import get_analysis
    from market.experiments.storage import STUDY_FILE, choose_default_directory
    from market.reporting.study_summary import summarize_study

    out = out or choose_default_directory(scenario, "", STUDY_FILE)
    with output.explain_interruption():
        study = market.compare(
            scenario,
            options.parse_strategies(strategies),
            vary=options.parse_sweeps(vary),
            values=options.parse_overrides(overrides),
            seeds=seeds,
            objective=objective,
            metrics=metrics,
            window=options.parse_window(window),
            sensitivity=sensitivity,
            jobs=jobs,
            scheduler=scheduler,
            fresh=fresh,
            resume=resume,
            out=out,
        )
    output.print_study_result(study, summarize_study(get_analysis(study)), out)


def tune_strategy(
    scenario: options.Scenario,
    strategy: Annotated[str, typer.Argument(metavar="STRATEGY", help="The strategy to tune.")],
    ranges: Annotated[
        list[str], make_option("NAME=LOW:HIGH", "A parameter and its range.", "--param")
    ],
    trials: Annotated[int, typer.Option(metavar="N", help="The settings to try.")] = 32,
    search_seeds: Annotated[
        int, typer.Option(metavar="N", help="The seeds of a trial that is not stopped early.")
    ] = 8,
    overrides: options.Overrides = None,
    seeds: Annotated[
        Any, options.make_seeds_option("The held-out seeds, on which the gain is measured.")
    ] = 10,
    objective: options.Objective = None,
    window: options.Window = None,
    sensitivity: options.Sensitivity = True,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    fresh: options.Fresh = False,
    resume: options.Resume = False,
    out: options.StudyDirectory = None,
) -> None:
    """Search for a strategy's best parameters, and measure their gain on held-out seeds."""
    from market.experiments.storage import TUNING_FILE, choose_default_directory
    from market.reporting.experiment_summaries import summarize_tuning

    out = out or choose_default_directory(scenario, "-tune", TUNING_FILE)
    with output.explain_interruption():
        tuning = market.tune_strategy(
            scenario,
            strategy,
            options.parse_ranges(ranges),
            trials=trials,
            search_seeds=search_seeds,
            values=options.parse_overrides(overrides),
            seeds=seeds,
            objective=objective,
            window=options.parse_window(window),
            sensitivity=sensitivity,
            jobs=jobs,
            scheduler=scheduler,
            fresh=fresh,
            resume=resume,
            out=out,
        )
    output.print_study_result(tuning, summarize_tuning(tuning), out)


def run_ab_test(
    scenario: options.Scenario,
    a: Annotated[str, typer.Argument(metavar="A", help="The control's strategy.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The treatment's strategy.")],
    overrides: options.Overrides = None,
    design: Annotated[
        str,
        typer.Option(
            metavar="NAME,...", help="Any of shared, separate, interleaved and switchback."
        ),
    ] = "shared,separate",
    period: Annotated[
        int | None,
        make_option(
            "STEPS",
            "Steps in a switchback's period. By default a twentieth of the run, rounded up to "
            "whole restocking cycles with their lead time.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        make_option("SHARE,...", "The shares of consumers who get B. By default 0.1,0.5."),
    ] = None,
    before: Annotated[
        int, typer.Option(metavar="STEPS", help="Serve A alone for these steps first; adds CUPED.")
    ] = 0,
    length: Annotated[
        str | None,
        make_option("STEPS,...", "Test lengths. By default a quarter, half and all of the run."),
    ] = None,
    seeds: options.Seeds = 20,
    objective: options.Objective = None,
    window: options.Window = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    fresh: options.Fresh = False,
    resume: options.Resume = False,
    out: options.StudyDirectory = None,
) -> None:
    """Simulate an A/B test, and compare its estimate with the true effect."""
    from market.experiments.storage import AB_TEST_FILE, choose_default_directory
    from market.reporting.experiment_summaries import summarize_ab_test
    from strategies.spec import parse_value

    out = out or choose_default_directory(scenario, "-abtest", AB_TEST_FILE)
    with output.explain_interruption():
        test = market.abtest(
            scenario,
            a,
            b,
            designs=[name.strip() for name in design.split(",")],
            period=period,
            before=before,
            splits=None if split is None else map(parse_value, split.split(",")),
            lengths=map(parse_value, length.split(",")) if length else None,
            values=options.parse_overrides(overrides),
            seeds=seeds,
            objective=objective,
            window=options.parse_window(window),
            jobs=jobs,
            scheduler=scheduler,
            fresh=fresh,
            resume=resume,
            out=out,
        )
    output.print_study_result(test, summarize_ab_test(test), out)


def estimate_off_policy(
    source: Annotated[
        str, make_source_argument("A log with propensities, or a scenario.", "DIR|SCENARIO")
    ],
    strategies: Annotated[
        list[str],
        typer.Argument(
            metavar="[LABEL=]S...", help="The targets. In a scenario, the logger comes first."
        ),
    ],
    reward: Annotated[
        Literal["clicks", "purchases", "revenue"] | None,
        typer.Option(help="What to count. By default clicks, or purchases if there are none."),
    ] = None,
    form: Annotated[
        Literal["position", "cascade", "slate"] | None,
        typer.Option(
            help="What a position's reward may depend on: its own item, those above it too, or "
            "all. By default the first that the log allows."
        ),
    ] = None,
    overrides: options.Overrides = None,
    window: options.Window = None,
    output_format: options.Format = "table",
    seeds: Annotated[
        Any, options.make_seeds_option("In a scenario, the logs to simulate: 20.")
    ] = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    fresh: options.Fresh = False,
    resume: options.Resume = False,
    out: options.StudyDirectory = None,
) -> None:
    """Estimate what other strategies would have earned on a log, or test those estimates."""
    from market.experiments.off_policy.study import is_log
    from market.experiments.storage import OFF_POLICY_FILE, choose_default_directory
    from market.reporting import experiment_summaries

    if out is None and not is_log(source):
        out = choose_default_directory(source, "-ope", OFF_POLICY_FILE)
    specs = options.parse_strategies(strategies)
    keywords: dict[str, Any] = {
        "reward": reward,
        "form": form,
        "values": options.parse_overrides(overrides),
        "window": options.parse_window(window),
        "seeds": seeds,
        "jobs": jobs,
        "scheduler": scheduler,
        "fresh": fresh or None,
        "resume": resume or None,
        "out": out,
    }
    # A log refuses the options of a study, so only those that the user gave are passed.
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if is_log(source):
        estimates: Any = market.ope(source, specs, **keywords)
        if output_format == "table":
            output.print_document(experiment_summaries.summarize_estimates(estimates))
        else:
            output.print_data(estimates, output_format)
        return
    with output.explain_interruption():
        study: Any = market.ope(source, specs, **keywords)
    if output_format == "table":
        summary = experiment_summaries.summarize_off_policy_study(study)
        output.print_study_result(study, summary, keywords["out"])
    else:
        output.print_data(study.summary, output_format)
        output.exit_on_failures(study.failures)


def reproduce_papers(
    paper: Annotated[
        str | None,
        typer.Argument(
            metavar="[PAPER]",
            help="yamashita2009, umeda2009, fleder2009 or chaney2018. By default, each in turn.",
        ),
    ] = None,
    claims: Annotated[
        list[str] | None,
        make_option(
            "NAME", "Run only what this claim needs, such as Y3, and no figure.", "--claim"
        ),
    ] = None,
    seeds: options.Seeds = 5,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    fresh: options.Fresh = False,
    resume: options.Resume = False,
    out: options.StudyDirectory = None,
) -> None:
    """Run a paper's experiments and judge its claims."""
    from market.experiments.reproduction import PAPERS
    from market.log.files import slugify
    from market.reporting.experiment_summaries import summarize_reproduction

    if claims and not paper:
        raise market.InputError("--claim needs a PAPER, as in: reproduce yamashita2009 --claim Y3")
    for name in [paper] if paper else PAPERS.list_names():
        directory = out if out and paper else (out or Path("studies", "papers")) / slugify(name)
        if claims and not out:  # so that it does not replace the whole paper's report
            directory = directory.with_name(slugify(name, *claims))
        with output.explain_interruption():
            reproduction = market.reproduce(
                name,
                claims=claims or None,
                seeds=seeds,
                jobs=jobs,
                scheduler=scheduler,
                fresh=fresh,
                resume=resume,
                out=directory,
            )
        print(reproduction.title, end="\n\n")
        output.print_document(summarize_reproduction(reproduction))
        output.print_report_path(directory)
        print()
