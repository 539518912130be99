"""Tuning: a search for a strategy's parameters, and a study of the best on held-out seeds."""
