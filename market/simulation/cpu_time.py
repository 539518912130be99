"""Measuring the CPU time that a site spends making slates, apart from simulating its market."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from numba.core import event

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ServingTimer(event.Listener):  # type: ignore[misc]
    """The CPU time of the calls to functions with `count_serving_time`.

    It excludes compiling Numba kernels and loading them from the cache. A worker does that once,
    on whichever run it gets first, and it can take longer than all of a study's slates.

    Attributes:
        seconds: The total so far.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._serving_depth = 0
        self._compiler_depth = 0
        self._last_time = 0.0

    def change_depth(self, *, serving: int = 0, compiler: int = 0) -> None:
        """Account for the time since the last change, and then enter (1) or leave (-1) a call."""
        now = time.process_time()
        if self._serving_depth and not self._compiler_depth:
            self.seconds += now - self._last_time
        self._last_time = now
        self._serving_depth += serving
        self._compiler_depth += compiler

    def on_start(self, _: event.Event) -> None:
        self.change_depth(compiler=1)

    def on_end(self, _: event.Event) -> None:
        self.change_depth(compiler=-1)


_active_timer: ContextVar[ServingTimer | None] = ContextVar("active_timer", default=None)


@contextmanager
def measure_serving_time() -> Iterator[ServingTimer]:
    """Yield a timer for every simulation that runs inside the block."""
    timer = ServingTimer()
    token = _active_timer.set(timer)
    try:
        with event.install_listener("numba:compiler_lock", timer):
            yield timer
    finally:
        _active_timer.reset(token)


def count_serving_time(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Add the calls of `function` to the timer of an enclosing `measure_serving_time`, if any."""

    @wraps(function)
    def call_timed(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        timer = _active_timer.get()
        if timer is None:
            return function(*arguments, **keywords)
        timer.change_depth(serving=1)
        try:
            return function(*arguments, **keywords)
        finally:
            timer.change_depth(serving=-1)

    return call_timed
