"""The experiments as users call them: one that is saved with `out` also gets its report."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from market.experiments import reproduction
from market.experiments.ab_test import ab_test
from market.experiments.comparison import compare as comparison
from market.experiments.off_policy import study as off_policy
from market.experiments.storage import BRIEF_FILE, REPORT_FILE, is_report
from market.experiments.tuning import tune

ResultT = TypeVar("ResultT")


def _add_report_option(run_experiment: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Give `run_experiment` the keyword `report`, which is true by default."""

    @wraps(run_experiment)
    def run_and_report(*arguments: Any, report: bool = True, **options: Any) -> ResultT:
        result = run_experiment(*arguments, **options)
        directory = options.get("out")
        if directory and is_report(brief_path := Path(directory, BRIEF_FILE)):
            brief_path.unlink()  # it describes older results, and nobody should send it on
        if directory and report:
            from market.reporting import html  # deferred, because Altair is slow to import

            html.report(directory)
        elif directory:
            Path(directory, REPORT_FILE).unlink(missing_ok=True)  # it describes older results
        return result

    signature = inspect.signature(run_experiment)
    report_parameter = inspect.signature(run_and_report, follow_wrapped=False).parameters["report"]
    parameters = sorted([*signature.parameters.values(), report_parameter], key=lambda p: p.kind)
    vars(run_and_report)["__signature__"] = signature.replace(parameters=parameters)
    return run_and_report


compare = _add_report_option(comparison.compare)
abtest = _add_report_option(ab_test.abtest)
ope = _add_report_option(off_policy.ope)
tune_strategy = _add_report_option(tune.tune_strategy)
reproduce = _add_report_option(reproduction.reproduce)
