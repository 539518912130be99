"""Isolation of a library call from the process's global state."""

import io
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from threading import RLock

import numpy as np

_lock = RLock()  # the state is process-wide, so runs in two threads take turns


@contextmanager
def isolate_global_state(seed: int) -> Iterator[None]:
    """Seed the global generators and discard all output in the block, and then restore both.

    PyTorch is seeded, and limited to one thread, only if it is already imported.
    """
    with _lock, ExitStack() as stack:
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.default_generator.manual_seed(seed)
            torch.set_num_threads(1)  # the thread count changes how sums round
        yield
