"""Reproducing a paper: running its script, and judging its claims from the measured intervals."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from market.experiments.execution.dispatch import resolve_seeds
from market.experiments.storage import REPRODUCTION_FILE, lock_directory, open_files, save_files
from market.statistics import Estimate, read_estimate
from strategies._utils.errors import InputError, truncate_repr
from strategies._utils.plugins import EntryPointGroup

PAPERS = EntryPointGroup("recmarket.papers", "paper")
HOLDS = "holds"
FAILS = "does not hold"
INCONCLUSIVE = "inconclusive"
MIN_SEEDS = 3  # for an interval; two values that happen to be close make one of almost no width


@attrs.frozen
class Test:
    """A requirement that an estimate lies between two bounds.

    Attributes:
        what: A description of the quantity.
        estimate: Its measured value and interval.
        above: The lower bound.
        below: The upper bound.
    """

    __test__ = False  # keeps pytest from collecting it

    what: str
    estimate: Estimate
    above: float = -math.inf
    below: float = math.inf

    @property
    def verdict(self) -> str:
        """`holds` or `does not hold` if the whole interval agrees, and else `inconclusive`."""
        if self.above < self.estimate.low and self.estimate.high < self.below:
            return HOLDS
        if self.estimate.high <= self.above or self.estimate.low >= self.below:
            return FAILS
        return INCONCLUSIVE


@attrs.frozen
class Claim:
    """One of a paper's claims, under one interpretation of its model.

    Attributes:
        name: A short identifier, such as `Y1`.
        statement: What the paper says.
        reading: The interpretation that was simulated.
        tests: What must be true for the claim to hold.
        beside: Related figures, which do not affect the verdict.
    """

    name: str
    statement: str
    reading: str
    tests: list[Test]
    beside: str = ""

    @property
    def verdict(self) -> str:
        """`holds` if all tests do, `does not hold` if any does not, and else `inconclusive`."""
        verdicts = {test.verdict for test in self.tests}
        if FAILS in verdicts:
            return FAILS
        return HOLDS if verdicts == {HOLDS} else INCONCLUSIVE


@attrs.frozen
class Reproduction:
    """The result of reproducing a paper.

    Attributes:
        title: The paper and its subject.
        note: How the claims were judged.
        claims: Each claim under each interpretation.
        figures: Altair charts by caption, or Vega-Lite specifications once saved and reopened.
        folder: Where it is saved, or None.
    """

    title: str
    note: str
    claims: list[Claim]
    figures: dict[str, Any]
    folder: Path | None = None

    @property
    def summary(self) -> pl.DataFrame:
        """A row for each test of each claim."""
        rows = [
            {
                "claim": claim.name,
                "statement": claim.statement,
                "reading": claim.reading,
                "verdict": claim.verdict,
                "test": test.what,
                **test.estimate.under("mean"),
                "above": test.above,
                "below": test.below,
                "beside": claim.beside,
            }
            for claim in self.claims
            for test in claim.tests
        ]
        return pl.DataFrame(rows).fill_nan(None)


def reproduce(
    paper: str,
    *,
    claims: str | Iterable[str] | None = None,
    seeds: int | Iterable[int] = 5,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
) -> Reproduction:
    """Run the experiments of `paper` and judge its claims.

    `paper` is a name in the entry point group `recmarket.papers`. With `claims`, a name such as
    "Y3" or several, only what those claims need is run, and there are no figures. The other
    arguments are those of `compare`. With fewer than three seeds, every claim is inconclusive.
    """
    run_paper = PAPERS.load(paper)
    if claims is not None:
        run_paper = _select_claims(paper, run_paper, claims)
    seed_list = resolve_seeds(seeds)
    with lock_directory(out, REPRODUCTION_FILE) as (directory, _):
        reproduction: Reproduction = run_paper(
            directory,
            seeds=seed_list,
            jobs=jobs,
            scheduler=scheduler,
            fresh=fresh,
            resume=resume,
            report=False,
        )
        if len(seed_list) < MIN_SEEDS:
            results = list(map(_remove_intervals, reproduction.claims))
            note = f"{reproduction.note} A verdict needs at least {MIN_SEEDS} seeds."
            reproduction = attrs.evolve(reproduction, claims=results, note=note)
        if not out:
            return reproduction
        figures = {caption: chart.to_dict() for caption, chart in reproduction.figures.items()}
        definition = {"title": reproduction.title, "note": reproduction.note, "figures": figures}
        summary = reproduction.summary
        save_files(directory, REPRODUCTION_FILE, definition, values=summary, summary=summary)
    return attrs.evolve(reproduction, folder=directory)


def read_reproduction(directory: Path) -> Reproduction:
    """Open the reproduction that `reproduce` saved in `directory`."""
    with open_files(directory, REPRODUCTION_FILE) as (definition, summary):
        claims = []
        groups = summary.partition_by("claim", "statement", "reading", "beside", as_dict=True)
        for (name, statement, reading, beside), rows in groups.items():
            tests = [
                Test(row["test"], read_estimate(row, "mean"), row["above"], row["below"])
                for row in rows.iter_rows(named=True)
            ]
            claims.append(Claim(name, statement, reading, tests, beside))
        return Reproduction(claims=claims, folder=directory, **definition)


def _select_claims(
    paper: str, run_paper: Callable[..., Reproduction], claims: str | Iterable[str]
) -> Callable[..., Reproduction]:
    """Restrict a paper's function to `claims`.

    The function may take `claims`, whose default lists all its names, and `with_figures`. It then
    skips what is not needed, and may return further claims. Otherwise the whole paper is run.
    """
    is_single = isinstance(claims, str) or not isinstance(claims, Iterable)
    names: list[Any] = [claims] if is_single else list(claims)

    def validate_names(valid_names: Collection[str]) -> None:
        unknown_names = [name for name in names if name not in valid_names]
        if unknown_names or not names:
            raise InputError(
                f"{paper} has no claim {truncate_repr(next(iter(unknown_names), names))}; "
                f"choose from {', '.join(dict.fromkeys(valid_names))}"
            )

    if parameter := inspect.signature(run_paper).parameters.get("claims"):
        validate_names(parameter.default)
        run_paper = partial(run_paper, claims=names, with_figures=False)

    def run_claims(directory: Path, **study_options: Any) -> Reproduction:
        reproduction = run_paper(directory, **study_options)
        validate_names([claim.name for claim in reproduction.claims])
        selected_claims = [claim for claim in reproduction.claims if claim.name in names]
        return attrs.evolve(reproduction, claims=selected_claims, figures={})

    return run_claims


def _remove_intervals(claim: Claim) -> Claim:
    tests = [
        attrs.evolve(test, estimate=Estimate(test.estimate.mean, math.nan, math.nan))
        for test in claim.tests
    ]
    return attrs.evolve(claim, tests=tests)
