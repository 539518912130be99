"""The engine: the state of a run, and the SimPy processes that advance it."""
