"""Running each rule on many generated cases, and shrinking a failure to a minimal case."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from random import Random
from tempfile import TemporaryDirectory
from textwrap import indent
from typing import Any

import attrs
import hypothesis
import numpy as np
from hypothesis import configuration
from hypothesis.errors import NoSuchExample

from strategies._utils.arrays import EMPTY
from strategies._utils.errors import InputError
from strategies.history import History
from strategies.testing.cases import GeneratedCase, generate_cases
from strategies.testing.harness import StrategyHarness
from strategies.testing.rules import RULES, Rule

DEFAULT_EXAMPLES = 100


class CheckFailed(AssertionError):
    """A strategy violated a rule. The message gives a minimal case and how to fix it."""


@attrs.frozen
class Check:
    """One rule applied to one strategy. Calling it raises `CheckFailed` on a violation."""

    _rule: Rule
    _harness: StrategyHarness
    _example_count: int
    _catalog: History | None

    @property
    def name(self) -> str:
        """The name of the rule."""
        return self._rule.name

    @property
    def description(self) -> str:
        """The rule, in one sentence."""
        return self._rule.find_violations.__doc__ or ""

    @property
    def is_prerequisite(self) -> bool:
        """Whether later checks are meaningful only if this one passes."""
        return self._rule.is_prerequisite

    def __str__(self) -> str:
        return f"{self._harness.label}-{self.name}"

    def __call__(self) -> None:
        __tracebackhide__ = True  # pytest then shows only the message
        if failure := self.find_failure():
            raise CheckFailed(failure)

    def find_failure(self) -> str | None:
        """Return a report on the minimal case that violates the rule, or None if none does.

        Raises:
            InputError: If the strategy rejects the market of every case.
        """
        harness = self._harness
        # Results are cached, so that a nondeterministic strategy's failure still shrinks.
        violations: dict[GeneratedCase, str | None] = {}

        def has_violation(case: GeneratedCase) -> bool:
            case = self._rule.transform_case(case)
            if case not in violations:
                violations[case] = None
                if not harness.get_rejection(case):
                    violations[case] = next(self._rule.find_violations(harness, case), None)
            return violations[case] is not None

        cases = _sample_cases(self._example_count, self._catalog)
        if all(map(harness.get_rejection, cases)):
            message = f"{harness.label} rejects every generated market: "
            message += str(harness.get_rejection(cases[0]))
            if self._catalog is None:
                message += "; use --scenario to name a market that it accepts"
            raise InputError(message)
        if not any(map(has_violation, cases)):
            return None
        _search_cases(has_violation, self._example_count, self._catalog)
        minimal_case = min(filter(violations.get, violations), key=lambda case: case.complexity)
        sections = {
            "Minimal case": minimal_case,
            "Violation": violations[minimal_case],
            "How to fix it": self._rule.advice,
        }
        lines = (f"  {title}:\n{indent(str(text), '    ')}" for title, text in sections.items())
        return "\n".join([f"{self.name}: {self.description}", *lines])

    def has_nonempty_slate(self) -> bool:
        """Return whether the strategy recommends any item. Empty slates pass checks vacuously."""
        return any(
            np.any(np.not_equal(response.slates, EMPTY))
            for case in _sample_cases(self._example_count, self._catalog)
            if not self._harness.get_rejection(case)
            for response in self._harness.get_responses(case)
        )


def checks_for(
    strategy: Any,
    *,
    examples: int = DEFAULT_EXAMPLES,
    catalogue: History | None = None,
    **parameters: Any,
) -> list[Check]:
    """Return the checks that apply to a strategy, for use with `pytest.mark.parametrize`.

    Args:
        strategy: A spec, a class or an instance.
        examples: The number of generated cases for each check.
        catalogue: A history, such as `Simulation(scenario).history`, whose consumers, items,
            attributes, features and labels every case uses. By default they are synthetic.
        **parameters: The strategy's parameters.

    Raises:
        InputError: If `examples` is below 1, or `strategy` is a schedule or is invalid.
    """
    if examples < 1:
        raise InputError(f"examples must be at least 1, got {examples}")
    harness = StrategyHarness(strategy, parameters)
    rules = [rule for rule in RULES if rule.is_applicable(harness)]
    return [Check(rule, harness, examples, catalogue) for rule in rules]


def check_strategy(
    strategy: Any,
    *,
    examples: int = DEFAULT_EXAMPLES,
    catalogue: History | None = None,
    **parameters: Any,
) -> None:
    """Run the checks that `checks_for` returns for the same arguments.

    Raises:
        CheckFailed: If any check fails. The message reports every failure.
    """
    __tracebackhide__ = True
    checks = checks_for(strategy, examples=examples, catalogue=catalogue, **parameters)
    if failures := [failure for _, failure in run_checks(checks) if failure]:
        raise CheckFailed("\n\n".join(failures))


def run_checks(checks: list[Check]) -> Iterator[tuple[Check, str | None]]:
    """Yield each check with its failure report or None, and stop if a prerequisite fails."""
    for check in checks:
        failure = check.find_failure()
        yield check, failure
        if failure and check.is_prerequisite:
            return


@lru_cache(maxsize=8)
def _sample_cases(example_count: int, catalog: History | None) -> list[GeneratedCase]:
    """Return the cases that a search starts with. Generation is slow, so all checks share them."""
    cases: list[GeneratedCase] = []
    _search_cases(cases.append, example_count, catalog)
    return cases


def _search_cases(
    predicate: Callable[[GeneratedCase], Any], example_count: int, catalog: History | None
) -> None:
    """Generate cases from a fixed seed, and shrink the first that satisfies `predicate`."""
    settings = hypothesis.settings(
        max_examples=example_count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    with _use_temporary_storage(), suppress(NoSuchExample):
        hypothesis.find(generate_cases(catalog), predicate, settings=settings, random=Random(0))


@contextmanager
def _use_temporary_storage() -> Iterator[None]:
    """Keep Hypothesis from writing a cache to the working directory, even with no database."""
    home_directory = configuration.storage_directory(intent_to_write=False).home_directory
    with TemporaryDirectory() as temporary_directory:
        configuration.set_hypothesis_home_dir(temporary_directory)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(home_directory)
