"""The search: Optuna proposes settings in batches, and successive halving stops the poor ones."""

import math
import statistics
from collections.abc import Callable, Sequence

import optuna

from market.experiments.tuning.space import ParameterRange, Setting
from market.experiments.tuning.trials import Trial, TrialState
from market.progress import track_progress

# A fixed size, and not the number of workers, so that the workers change no proposal.
BATCH_SIZE = 8
FIRST_SEED_COUNT = 2

# Takes settings, a number of search seeds and a progress title. Returns each one's mean, or NaN.
Evaluate = Callable[[list[Setting], int, str], list[float]]


def run_search(
    ranges: Sequence[ParameterRange],
    evaluate: Evaluate,
    *,
    trial_count: int,
    seed_count: int,
    lower_is_better: bool,
) -> list[Trial]:
    """Run and return `trial_count` trials. They depend only on the arguments, so a search replays.

    A trial's seeds double, up to `seed_count`, while its mean is at least as good as the median of
    all trials on the same seeds. Optuna's pruners decide on each trial before they have seen the
    rest of its batch, so they would continue a poor first trial and prune a good second one.
    """
    study = _create_study(lower_is_better=lower_is_better)
    distributions = {entry.key: _create_distribution(entry) for entry in ranges}
    trials: list[Trial] = []
    with track_progress("tuning", trial_count) as report_progress:
        for start in range(0, trial_count, BATCH_SIZE):
            stop = min(start + BATCH_SIZE, trial_count)
            proposals = [study.ask(distributions) for _ in range(start, stop)]
            batch = [_create_trial(proposal, ranges) for proposal in proposals]
            trials += batch
            for count in _list_seed_counts(seed_count):
                survivors = [trial for trial in batch if trial.state is TrialState.COMPLETE]
                if not survivors:
                    break
                title = f"trials {start + 1} to {stop} of {trial_count}, on {count} seeds"
                means = evaluate([trial.setting for trial in survivors], count, title)
                for trial, mean in zip(survivors, means, strict=True):
                    trial.means[count] = mean
                    if math.isnan(mean):
                        trial.state = TrialState.NO_VALUE
                if count < seed_count:
                    for trial in _find_poor_trials(batch, trials, count, lower_is_better):
                        trial.state = TrialState.PRUNED
            for proposal, trial in zip(proposals, batch, strict=True):
                _report_trial(study, proposal, trial)
            report_progress(stop)
    return trials


def _find_poor_trials(
    batch: list[Trial], trials: list[Trial], seed_count: int, lower_is_better: bool
) -> list[Trial]:
    """Return the trials of `batch` that are worse than the median of `trials` on these seeds."""
    sign = -1 if lower_is_better else 1
    scores = {
        trial.number: sign * trial.means[seed_count]
        for trial in trials
        if not math.isnan(trial.means.get(seed_count, math.nan))
    }
    return [
        trial
        for trial in batch
        if trial.number in scores and scores[trial.number] < statistics.median(scores.values())
    ]


def _create_trial(proposal: optuna.Trial, ranges: Sequence[ParameterRange]) -> Trial:
    setting = {entry.key: entry.round_value(proposal.params[entry.key]) for entry in ranges}
    return Trial(proposal.number, setting)


def _list_seed_counts(seed_count: int) -> list[int]:
    counts = [min(FIRST_SEED_COUNT, seed_count)]
    while counts[-1] < seed_count:
        counts.append(min(2 * counts[-1], seed_count))
    return counts


def _create_study(*, lower_is_better: bool) -> optuna.Study:
    # The constant liar keeps the proposals of one batch apart.
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=BATCH_SIZE, constant_liar=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it prints the study's random name
    try:
        return optuna.create_study(
            direction="minimize" if lower_is_better else "maximize", sampler=sampler
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


def _create_distribution(entry: ParameterRange) -> optuna.distributions.BaseDistribution:
    if entry.is_integer:
        return optuna.distributions.IntDistribution(
            int(entry.low), int(entry.high), log=entry.is_logarithmic
        )
    return optuna.distributions.FloatDistribution(entry.low, entry.high, log=entry.is_logarithmic)


def _report_trial(study: optuna.Study, proposal: optuna.Trial, trial: Trial) -> None:
    """Tell the sampler the result. It ranks pruned trials by their last step, and then by value."""
    if trial.state is TrialState.COMPLETE:
        study.tell(proposal, trial.mean)
        return
    if trial.state is TrialState.PRUNED:
        proposal.report(trial.mean, step=trial.seed_count)
    # The sampler ignores the state FAIL, so a trial with no value is pruned at no step instead.
    study.tell(proposal, state=optuna.trial.TrialState.PRUNED)
