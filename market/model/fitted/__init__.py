"""The model of a fitted market: its parameters, their storage, and their use in a run."""
