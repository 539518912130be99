"""The market model: its state, and the tastes, choices and dynamics that act on it."""
