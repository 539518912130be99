"""The brief's decision, its gain and what could change it, assembled as a `Document`."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from market.experiments import phrases
from market.experiments.ab_test.plan import plan_next_test
from market.experiments.assumptions import MONEY_TOTALS
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.sensitivity import Reversal, find_reversals
from market.experiments.comparison.verdict import format_unranked
from market.fitting.uncertain_keys import SCALE_KEYS
from market.formatting import format_count, format_list, format_number
from market.reporting.brief import evidence, wording
from market.reporting.brief.example import build_example_sections
from market.reporting.brief.gain import (
    COUNT_TOTALS,
    Gain,
    compute_shop_totals,
    estimate_gain,
    get_history_summary,
)
from market.reporting.brief.next_test import build_test_section
from market.reporting.brief.wording import describe_assumption, describe_metric, format_names
from market.reporting.document import Document, Section, Table
from market.statistics import (
    RANGE_COVERAGE,
    Prediction,
    Significance,
    classify_difference,
    predict_draw,
)
from strategies._utils.errors import InputError

MAX_TABLE_ROWS = 3  # besides the baseline's
MAX_LISTED_ASSUMPTIONS = 2

_PAGES = {"home": "the shop", "product": "product pages", "cart": "the cart"}
_RELATIONS = {"<": "low", ">": "high"}


def build_brief(analysis: StudyAnalysis, currency: str | None) -> Document:
    """Build the brief of a study.

    Args:
        analysis: The study.
        currency: The three-letter code of the currency of its prices.

    Raises:
        InputError: If the study has several markets or fewer than two strategies with a result, or
            if `currency` is invalid.
    """
    markets = list(dict.fromkeys(condition.market for condition in analysis.design.conditions))
    if len(markets) > 1:
        raise InputError(
            f"a brief describes one market, and this study has {len(markets)}, such as "
            f"{markets[0]}; repeat compare with --set in place of --vary"
        )
    return _BriefBuilder(analysis, wording.get_currency_prefix(currency)).build_document()


class _BriefBuilder:
    """Words the findings of one market. The main comparison is of the leader with its rival."""

    def __init__(self, analysis: StudyAnalysis, currency_prefix: str) -> None:
        self._analysis = analysis
        self._currency_prefix = currency_prefix
        self._metadata = analysis.result.metadata
        self._findings = build_findings(analysis)
        self._board = board = self._findings.leaderboards[0]
        if board.rival is None or not len(board.leads[board.rival].differences):
            cause = " ".join(format_unranked(analysis, board))
            raise InputError(
                f"a brief needs two strategies with a value of {analysis.objective} on one seed, "
                f"and this study has one for {format_list(list(board.scores)) or 'no strategy'}. "
                + (cause or "Compare the shop's current strategy, or none, with another.")
            )
        self._rival = board.rival
        conditions = [analysis.design.conditions[index] for index in board.conditions.values()]
        self._names = wording.describe_strategies(conditions)
        self._quoted = {label: f"“{name}”" for label, name in self._names.items()}

    def build_document(self) -> Document:
        board = self._board
        leader = self._quoted[board.leader]
        rival = self._quoted[self._rival]
        pair = {board.conditions[board.leader]: leader, board.conditions[self._rival]: rival}
        plan = plan_next_test(self._analysis, board)
        name = wording.truncate_name(self._analysis.result.name)
        page = _PAGES[self._metadata.site.placement]
        return Document(
            title=f"Which recommendations should {page} show?",
            subtitle=f"{name}: {evidence.format_source(self._metadata)}",
            headlines=[self._format_decision()],
            remarks=[" ".join(self._format_gain())],
            warnings=list(filter(None, [" ".join(self._format_warnings())])),
            sections=[
                *self._build_option_sections(),
                Section("What could change this", [" ".join(self._format_assumptions())]),
                evidence.build_evidence_section(self._metadata),
                *build_example_sections(self._analysis.result, pair, self._currency_prefix),
                build_test_section(plan, leader, rival, self._currency_prefix),
            ],
        )

    @cached_property
    def _reversals(self) -> list[Reversal]:
        """The assumptions that change the winner, from the draws or from an old study's trials."""
        reversals = list(self._board.reversals)
        for name, trial in self._analysis.trials.items():
            winner = build_findings(trial).leaderboards[0].winner
            if winner not in (None, self._board.leader) and winner in self._names:
                key, _, value = name.partition("=")
                reversals.append(Reversal(key, winner, "=", value))
        return reversals

    @property
    def _has_dates(self) -> bool:
        check = self._metadata.fit_check
        return bool(check and check.starts and check.step)

    def _format_decision(self) -> str:
        board = self._board
        leader = self._quoted[board.leader]
        baseline = self._quoted[board.baseline]
        if self._reversals:
            reversal = self._reversals[0]
            rivals = {entry.rival for entry in self._reversals}
            is_replaced = board.baseline in board.beaten and board.baseline not in rivals
            opening = f"Replace {baseline}. " if is_replaced else ""
            return (
                f"{opening}{leader} leads, but {self._quoted[reversal.rival]} could be better. It "
                f"depends on {describe_assumption(reversal.key)}, which is uncertain."
            )
        if board.winner == board.baseline:
            return f"Stay with {leader}. No other option did as well."
        if board.winner:
            return f"Choose {leader} over {self._quoted[self._rival]}."
        unbeaten = [self._quoted[label] for label in board.scores if label not in board.beaten]
        tie = f"The simulation cannot separate {format_names(unbeaten)}."
        if board.baseline in board.beaten:
            return f"Replace {baseline}, though there is no clear winner. {tie}"
        if board.baseline in board.scores:
            return f"There is no clear winner, so no clear reason to replace {baseline}. {tie}"
        return f"There is no clear winner. {tie}"

    def _format_gain(self) -> Iterator[str]:
        analysis = self._analysis
        objective = analysis.objective
        leader = self._board.leader
        gain = self._estimate_gain(objective, leader, self._rival)
        period = "In the simulation"
        if self._has_dates:
            period = phrases.format_period(self._metadata, analysis.steps)
        yield (
            f"{period}, {self._quoted[leader]} in place of {self._quoted[self._rival]} would "
            f"change {self._describe_total(objective)} by {self._format_range(objective, gain)}."
        )
        if "revenue" not in analysis.metric_info:
            yield "There are no prices, so this cannot be stated in money."
        elif objective not in MONEY_TOTALS:
            revenue = self._estimate_gain("revenue", leader, self._rival)
            yield (
                f"It would change {self._describe_total('revenue')} by "
                f"{self._format_range('revenue', revenue)}."
            )
        elif not self._has_dates:
            yield "There are no real dates, so this cannot be stated in money."
        if self._findings.fixed_specs:
            yield "Other pages keep their own recommendations under every option."
        coverage = format_number(gain.absolute.coverage, percent=True)
        if math.isnan(gain.absolute.low):
            yield "This is a single simulation, so it has no range and may be chance."
        elif analysis.draws:
            yield f"About {coverage} of simulations with plausible assumptions fall in this range."
        else:
            yield f"The range allows for chance alone, with {coverage} confidence."

    def _format_warnings(self) -> Iterator[str]:
        board = self._board
        money = self._findings.money
        yield from evidence.format_fit_warnings(self._metadata.fit_check)
        if predict_draw(board.leads[self._rival].differences).coverage < RANGE_COVERAGE:
            yield "Few simulations were run, so this is only a first look."
        if money and money.revenue_bias:
            yield "These simulated customers overspend on expensive recommendations."
        if money and money.is_margin_assumed:
            yield "The margins are assumed, since the data has none."
        if lead := board.no_slate_lead:
            significance = classify_difference(lead.absolute, self._analysis.lower_is_better)
            scope = "on these pages" if "home" in self._findings.fixed_specs else "at all"
            if significance is Significance.WORSE:
                yield f"Showing no recommendations {scope} does better still."
            elif significance is Significance.INCONCLUSIVE:
                yield f"No option clearly beats showing no recommendations {scope}."
        if board.declines:
            yield f"{self._quoted[board.leader]} brings fewer {format_list(list(board.declines))}."
        if board.unranked:
            names = format_names([self._quoted[label] for label in board.unranked])
            yield f"{names} could not be judged."
        elif self._findings.failed_run_count:
            yield "Some simulations failed, and are left out."

    def _build_option_sections(self) -> Iterator[Section]:
        """Yield a table of the best options, if the main comparison does not cover them all."""
        board = self._board
        if len(board.scores) <= 2:
            return
        objective = self._analysis.objective
        reference = board.baseline if board.baseline in board.scores else self._rival
        labels = [label for label in board.scores if label != reference]
        change_title = f"Change in {describe_metric(objective)}"
        records = []
        for label in [*labels[:MAX_TABLE_ROWS], reference]:
            change = self._format_range(objective, self._estimate_gain(objective, label, reference))
            probability = board.best_probabilities.get(label)
            records.append(
                {
                    "Option": self._names[label],
                    change_title: None if label == reference else change,
                    "Chance of being best": format_number(probability, percent=True),
                }
            )
        scope = "Each option"
        if len(labels) > MAX_TABLE_ROWS:
            scope = f"The best {MAX_TABLE_ROWS} of {len(labels)} options"
        yield Section(f"{scope} against {self._quoted[reference]}", [Table.from_records(records)])

    def _format_assumptions(self) -> Iterator[str]:
        analysis = self._analysis
        if self._reversals:
            for reversal in self._reversals[:MAX_LISTED_ASSUMPTIONS]:
                yield f"{self._quoted[reversal.rival]} does better {_format_condition(reversal)}."
        elif analysis.draws:
            yield (
                f"We varied {format_count(len(analysis.draws), 'assumption')} over "
                f"{format_count(len(analysis.result.seeds), 'simulation')}, and none "
                "alone clearly decides which option leads."
            )
        if analysis.draws:
            yield self._format_gain_dependence()
        if held := [entry.key for entry in analysis.assumptions if entry.key not in analysis.draws]:
            yield (
                "The real range is wider, because this one ignores our uncertainty about "
                f"{_format_topics(held)}."
            )
        if not analysis.assumptions:
            yield "No assumption was varied, so real customers may behave differently."
        yield "The cost of building and running each option is not counted."

    def _format_gain_dependence(self) -> str:
        """Name an assumption that moves the gain, or else examples of those that were drawn."""
        draws = self._analysis.draws
        lead = self._board.leads[self._rival]
        gains = lead.by_seed * (-1 if self._analysis.lower_is_better else 1)
        # A reversal against the median is an assumption under which the gain is clearly below it.
        shortfalls = find_reversals({self._rival: gains - np.nanmedian(gains)}, draws)
        if shortfalls:
            return f"The gain is smaller {_format_condition(shortfalls[0])}."
        return f"We had to assume {_format_topics(list(draws))}."

    def _is_total(self, metric: str) -> bool:
        """Return whether `metric` is stated as a total, which means nothing without real dates."""
        return self._has_dates and metric in (*MONEY_TOTALS, *COUNT_TOTALS)

    def _describe_total(self, metric: str) -> str:
        name = describe_metric(metric)
        if not self._is_total(metric):
            return name
        if get_history_summary(self._metadata):
            return f"the whole shop's {name}"
        count = format_count(self._metadata.scenario["consumers"]["count"], "customer")
        return f"the {name} of a shop with {count}"

    def _estimate_gain(self, metric: str, label: str, reference: str) -> Gain:
        values = self._analysis.get_run_values(metric)
        if self._is_total(metric):
            values = compute_shop_totals(self._analysis, metric)
        indices = self._board.conditions
        return estimate_gain(self._analysis, values, indices[label], indices[reference])

    def _format_range(self, metric: str, gain: Gain) -> str:
        """Format as `+£1,700 to +£14,000 (+0.5% to +4%)`, or as the part that has a meaning."""
        prefix = self._currency_prefix if metric in MONEY_TOTALS else ""
        amounts = _format_bounds(gain.absolute, 1, prefix, "")
        if gain.relative is None:
            return amounts
        percentages = _format_bounds(gain.relative, 100, "", "%")
        return f"{amounts} ({percentages})" if self._is_total(metric) else percentages


def _format_bounds(prediction: Prediction, scale: float, prefix: str, suffix: str) -> str:
    bounds = [prediction.median] if math.isnan(prediction.low) else prediction[1:3]
    texts = (wording.format_change(scale * bound, prefix, suffix) for bound in bounds)
    return " to ".join(dict.fromkeys(texts))


def _format_condition(reversal: Reversal) -> str:
    topic = describe_assumption(reversal.key)
    if reversal.relation in _RELATIONS:
        return f"toward the {_RELATIONS[reversal.relation]} end of our range for {topic}"
    return f"under one plausible assumption about {topic}"


def _format_topics(keys: list[str]) -> str:
    """List what `keys` stand for, starting with those that scale every strategy's gain."""
    keys = sorted(keys, key=lambda key: key not in SCALE_KEYS)
    topics = list(dict.fromkeys(map(describe_assumption, keys)))
    suffix = ", among other things" if len(topics) > MAX_LISTED_ASSUMPTIONS else ""
    return format_list(topics[:MAX_LISTED_ASSUMPTIONS]) + suffix
