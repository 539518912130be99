"""The public interface of a run: running it, serving it round by round, and forking it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

import attrs
from numpy.typing import ArrayLike

from market.config.ineffective_keys import reject_ineffective_keys
from market.config.loading import ScenarioLike, get_scenario_label
from market.config.schema import Scenario
from market.log.reader import Log
from market.log.writer import LogWriter
from market.model.outcome import Outcome
from market.model.world import Effect, World
from market.progress import track_progress
from market.simulation import provenance
from market.simulation.processes import ProcessScheduler
from market.simulation.recording import Records
from market.simulation.routing import Requests
from market.simulation.run_config import (
    RunConfig,
    build_final_run_config,
    build_run_config,
    create_runners,
)
from market.simulation.runtime import pause_garbage_collector, raise_mmap_threshold
from market.simulation.state import State
from market.simulation.visits import Visits
from strategies._utils.arrays import Ints
from strategies._utils.errors import (
    InputError,
    RunError,
    make_unknown_name_error,
    prefix_errors,
    wrap_errors,
)
from strategies._utils.validation import Range, validate_value
from strategies.history import History
from strategies.ranking import InvalidSlateError, validate_slates
from strategies.spec import Schedule

Seed = Annotated[int, Range(0, 2**63 - 1)]


class Simulation:
    """One run of a scenario, which a script can advance in stages.

    Args:
        scenario: A bundled scenario's name, a file's path or a `Scenario`.
        strategy: A spec, a class, an object or a `Schedule`, or a dict of these by arm. The
            default is the scenario's.
        seed: The seed of every random stream.
        values: Overrides by dotted key, as with `--set`.
        out: The log's output directory. By default the log stays in memory.

    Raises:
        InputError: If an argument is invalid. Nothing has been written at that point.
    """

    def __init__(
        self,
        scenario: ScenarioLike | RunConfig,
        strategy: Any = None,
        seed: int = 0,
        *,
        values: Mapping[str, Any] | None = None,
        out: str | Path | None = None,
    ) -> None:
        if isinstance(scenario, RunConfig):
            config = scenario
        else:
            config = build_run_config(scenario, strategy, values)
            reject_ineffective_keys([config.scenario])
        memory = config.estimate_memory(log_in_memory=out is None)
        with memory.explain_memory_errors():
            with prefix_errors(get_scenario_label(config.scenario)):
                memory.validate()
                state = State(config, validate_value("seed", seed, Seed), memory)
            manifest = provenance.create_manifest(
                config.scenario,
                state.seed,
                has_ratings=state.world.preferences.rated,
                has_clicks=state.choices.has_clicks,
            )
            self._initialize(state, LogWriter(manifest, out))
            provenance.record_strategies(self._writer.manifest, state.router.routes)
            self._write_step(state.pop_initial_records())
            if state.world.fitted and out is not None:
                self._writer.flush()  # the history gets its own file, which a study's runs share

    @property
    def scenario(self) -> Scenario:
        """The scenario, with the overrides applied."""
        return self._state.scenario

    @property
    def seed(self) -> int:
        """The seed of every random stream."""
        return self._state.seed

    @property
    def world(self) -> World:
        """The true state of the market."""
        return self._state.world

    @property
    def step(self) -> int:
        """The last completed step."""
        state = self._state
        return state.world.step if state.visits is None else state.world.step - 1

    @property
    def outcome(self) -> Outcome | None:
        """The events of the last completed step. Unlike `log`, it takes constant time."""
        return self._state.outcome

    @property
    def strategy(self) -> Any:
        """The trained strategy that serves `site.placement`, or a dict of them by arm."""
        by_arm = {route.arm: route.current_strategy for route in self._state.router.routes}
        return by_arm.get(None, by_arm)

    @property
    def history(self) -> History:
        """The site's history, as a strategy receives it."""
        return self._state.router.histories.get_history()

    @property
    def log(self) -> Log:
        """The events of all completed steps."""
        return self._writer.flush(self._error_message)

    def run(self, until: int | None = None, on_step: Callable[[int], object] | None = None) -> Log:
        """Run through step `until`, and return the log so far.

        Args:
            until: The last step to run. The default is the scenario's last.
            on_step: Called with the number of each step once it is complete.

        Raises:
            RunError: If a step fails. The completed steps stay in `log`.
        """
        start_step = self.step
        if until is None:
            until = self.scenario.steps
        allowed_steps = Annotated[int, Range(start_step, self.scenario.steps)]
        until = validate_value("until", until, allowed_steps)
        fields = {"scenario": self.scenario.name, "seed": self.seed}
        with (
            self._guard_execution() as collect_if_due,
            track_progress("run", until - start_step, **fields) as report_progress,
        ):
            for step in range(start_step + 1, until + 1):
                while self.step < step:
                    self._serve_round(self._ensure_step_started())
                collect_if_due()
                report_progress(step - start_step)
                if on_step:
                    on_step(step)
            return self.log

    def requests(self) -> Requests | None:
        """Return the next round of page requests, or None if the run is complete."""
        with self._guard_execution():
            while self.step < self.scenario.steps:
                visits = self._ensure_step_started()
                if len(visits.visitors):
                    return self._state.open_requests(visits)
                self._serve_round(visits)
        return None

    def answer(self, slates: ArrayLike | None = None, *, fallback: bool = True) -> Outcome:
        """Serve the round that `requests` returns.

        Args:
            slates: Item ids of shape `(len(requests), requests.k)`, best first, with -1 for an
                empty position. By default the site's strategies make the slates.
            fallback: Whether to fill the empty positions of `slates`, as `site.fallback` says.

        Returns:
            The round's impressions, clicks and purchases.

        Raises:
            InputError: If the run is complete, or `slates` is invalid. The requests stay pending.
        """
        requests = self.requests()
        if requests is None:
            raise InputError(f"no requests to answer: the run ended with step {self.step}")
        if slates is not None:
            try:
                eligibility = self.world.eligibility
                slates = validate_slates(slates, requests.consumers, requests.k, eligibility)
            except InvalidSlateError as error:
                raise InputError(f"invalid slates: your model {error}") from None
        with self._guard_execution():
            visits = self._ensure_step_started()
            self._serve_round(visits, slates, fallback=fallback)
        return visits.build_outcome(visits.rounds[-1:])

    def switch(self, strategy: Any, *, arm: str | None = None) -> None:
        """Replace the remaining schedule, from the first step of which no round has been served.

        Args:
            strategy: A spec, a class, an object or a `Schedule`.
            arm: The arm to switch. By default every arm switches.

        Raises:
            InputError: If `arm` is unknown, or `strategy` schedules a switch for an earlier step.
        """
        router = self._state.router
        routes = [route for route in router.routes if arm in (None, route.arm)]
        if not routes:
            raise make_unknown_name_error("arm", arm, self.scenario.site.arms)
        visits = self._state.visits
        start_step = self.step + (2 if visits and visits.rounds else 1)
        first_stage, *later_stages = Schedule.of(strategy).stages
        for stage in later_stages:
            if stage.condition == "step" and stage.threshold <= start_step:
                raise InputError(
                    f"the switch to {stage.label} at step {stage.threshold} must come after "
                    f"step {start_step}, on which {first_stage.label} starts"
                )
        schedule = Schedule((attrs.evolve(first_stage, threshold=start_step), *later_stages))
        for route in routes:
            router.switch_route(route, create_runners(self.scenario, schedule))
        provenance.record_strategies(self._writer.manifest, router.routes)

    def fork(self, *, out: str | Path | None = None) -> Self:
        """Return an independent copy of this run, whose log begins with the events so far.

        Args:
            out: The output directory of the copy's log. By default it stays in memory.

        Raises:
            RunError: If this run has failed, or holds an object that cannot be copied.
        """
        self._raise_if_failed()
        with wrap_errors("an object in this run cannot be copied; give it a __deepcopy__ method"):
            state = self._state.copy()
        fork = object.__new__(type(self))
        fork._initialize(state, LogWriter.copy_from_log(self.log, out))
        return fork

    def __deepcopy__(self, memo: object = None) -> Self:
        return self.fork()

    __copy__ = __deepcopy__

    def __getstate__(self) -> tuple[State, LogWriter]:
        self._raise_if_failed()
        # The log is copied to memory, so that two runs never write to one directory.
        return self._state, LogWriter.copy_from_log(self.log, None)

    def __setstate__(self, pickled: tuple[State, LogWriter]) -> None:
        self._initialize(*pickled)

    def _initialize(self, state: State, writer: LogWriter) -> None:
        """Adopt a new or copied state, and create its processes."""
        raise_mmap_threshold()
        self._state = state
        self._writer = writer
        self._error_message: str | None = None
        state.router.histories.set_log_source(writer.flush)
        has_product_pages = state.scenario.site.product is not None
        self._scheduler = ProcessScheduler(has_product_pages=has_product_pages)
        if state.visits:
            self._scheduler.start_step(state.visits)

    def _ensure_step_started(self) -> Visits:
        """Return the current step's visits, beginning the next step if none is in progress."""
        visits = self._state.visits
        if visits is None:
            with wrap_errors(f"step {self.step + 1}"):
                if self.world.pending_changes:  # a script made them after the last step
                    self._write_step(self._state.commit_changes())
                visits = self._state.begin_step()
            self._scheduler.start_step(visits)
        return visits

    def _serve_round(
        self, visits: Visits, caller_slates: Ints | None = None, *, fallback: bool = True
    ) -> None:
        """Serve one round, and end the step if no request remains."""
        state = self._state
        with wrap_errors(f"step {visits.step}"):
            requests = state.open_requests(visits)
            slates = state.router.serve(requests, caller_slates, fallback=fallback)
            state.close_requests()
        self._scheduler.send_slates(slates)
        if caller_slates is not None:
            provenance.record_caller(self._writer.manifest, visits.step)
        if not visits.pending:
            with wrap_errors(f"step {visits.step}"):
                self._write_step(state.end_step(visits))

    def _write_step(self, records: Records) -> None:
        if any(Effect.LAUNCHES in change.effect for change in self._state.dynamics.last_changes):
            self._writer.manifest.launches_in_changes = True
        self._writer.append_step(self.step, records)
        if self.step == self.scenario.steps:
            self._scheduler.stop()
            self._writer.flush()

    def _raise_if_failed(self) -> None:
        if self._error_message:
            raise RunError(f"cannot continue a run that has failed: {self._error_message}")

    @contextmanager
    def _guard_execution(self) -> Iterator[Callable[[], None]]:
        """Pause the garbage collector. On any error, flush the completed steps and record it."""
        self._raise_if_failed()
        try:
            with (
                self._state.memory.explain_memory_errors(),
                pause_garbage_collector() as collect_if_due,
            ):
                yield collect_if_due
        except BaseException as error:
            # SimPy raises a copy of a process's exception, with the original as its cause.
            original = error.__cause__ if type(error.__cause__) is type(error) else error
            self._error_message = str(original) or "it was interrupted"
            # If a write failed, the flush fails too, and the manifest on disk is still valid.
            with suppress(RunError):
                self._writer.flush(self._error_message)
            raise original from original.__cause__


def run(
    scenario: ScenarioLike,
    strategy: Any = None,
    seed: int = 0,
    *,
    values: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> Log:
    """Run a scenario to its last step, and return its log. See `Simulation` for the arguments.

    Raises:
        InputError: If an argument is invalid, or `values` sets a parameter of an unused strategy.
        RunError: If a step fails.
    """
    return Simulation(build_final_run_config(scenario, strategy, values), seed=seed, out=out).run()


def get_state(simulation: Simulation) -> State:
    """Return the state of `simulation`, for engine code such as `SequentialSimulation`.

    This is a function because every public member of `Simulation` is a documented interface.
    """
    return simulation._state
