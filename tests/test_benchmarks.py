"""The benchmarks take too long for CI, so this checks only that their cases are still valid."""

import pytest

import market
from benchmarks import wide

pytestmark = pytest.mark.slow

CASES = wide.build_run_cases()


@pytest.mark.parametrize("scenario", wide.MARKETS.values())
@pytest.mark.parametrize("name", CASES)
def test_case_of_wide_suite_is_accepted(name, scenario):
    strategy, overrides = CASES[name]
    for size in wide.SIZES.values():
        values = size | overrides | {"consumers.count": 300, "steps": 3}
        assert market.Simulation(scenario, strategy, values=values).run(until=1).last_step == 1
