"""Opening a directory of results, whichever command wrote it."""

from collections.abc import Callable
from pathlib import Path

from market.experiments import storage
from market.experiments.ab_test.ab_test import ABTest, read_abtest
from market.experiments.comparison.study import Study, read_study
from market.experiments.off_policy.study import OffPolicyStudy, read_ope
from market.experiments.reproduction import Reproduction, read_reproduction
from market.experiments.tuning.result import Tuning, read_tuning
from market.log.reader import Log, read_log

Results = Log | Study | ABTest | OffPolicyStudy | Reproduction | Tuning

_READERS: dict[str, Callable[[Path], Results]] = {
    storage.STUDY_FILE: read_study,
    storage.AB_TEST_FILE: read_abtest,
    storage.OFF_POLICY_FILE: read_ope,
    storage.REPRODUCTION_FILE: read_reproduction,
    storage.TUNING_FILE: read_tuning,
}


def open_results(source: Results | str | Path) -> Results:
    """Return the results in the directory `source`, or `source` itself if it is not a path."""
    if not isinstance(source, str | Path):
        return source
    for definition_file, read_results in _READERS.items():
        if Path(source, definition_file).exists():
            return read_results(Path(source))
    return read_log(source)
