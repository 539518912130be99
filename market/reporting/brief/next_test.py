"""What the brief says of the live test to run next."""

from market.experiments.ab_test.plan import MAX_FEASIBLE_WEEKS, ABTestPlan, PlannedTest
from market.experiments.traffic.history import CAPPED_REVENUE
from market.experiments.traffic.variance import PlanDesign
from market.formatting import format_count, format_number
from market.reporting.brief.wording import describe_metric
from market.reporting.document import Section

_METHODS = {
    PlanDesign.SPLIT: "Show each to a random half of the customers, and compare {metric}",
    PlanDesign.CUPED: (
        "Show each to a random half of the customers, and compare {metric}, allowing for what each "
        "customer bought before"
    ),
    PlanDesign.SWITCHBACK: "Switch the whole shop between them at random, and compare {metric}",
}


def build_test_section(
    plan: ABTestPlan | None, leader: str, rival: str, currency_prefix: str
) -> Section:
    """Describe the shortest feasible test of `leader` against `rival`, which are their names."""
    heading = "The test to run next"
    opening = f"Test {leader} against {rival} in the live shop."
    if plan is None or plan.best is None:
        text = (
            f"{opening} Show each to a random half of the customers. This study lacks the real "
            "sales over time that would tell how long that takes."
        )
        return Section(heading, [text])
    if plan.is_feasible:
        return Section(heading, [f"{opening} {_format_test(plan, plan.best, currency_prefix)}"])
    text = (
        f"At the shop's traffic, no live test of {MAX_FEASIBLE_WEEKS} weeks or less is likely to "
        f"detect the difference in {describe_metric(plan.objective)} between {leader} and {rival}."
    )
    if plan.proxy:
        test = _format_test(plan, plan.proxy, currency_prefix)
        return Section(heading, [f"{text} An indirect test is possible. {test}"])
    return Section(heading, [f"{text} Decide on this evidence, and on what each costs to run."])


def _format_test(plan: ABTestPlan, test: PlannedTest, currency_prefix: str) -> str:
    metric = describe_metric(test.metric)
    if test.metric == CAPPED_REVENUE:
        cap = format_number(plan.traffic.revenue_cap, digits=3)
        metric = f"revenue, counting at most {currency_prefix}{cap} of each visit"
    text = f"{_METHODS[test.design].format(metric=metric)}. It needs about "
    text += format_count(test.weeks, "week")
    longest = test.weeks_range[1]
    if longest > MAX_FEASIBLE_WEEKS:
        return f"{text}, but may show nothing if the gain is smaller than expected."
    if longest > test.weeks:
        return f"{text}, or {format_number(longest, 0)} if the gain is smaller than expected."
    return f"{text}."
