"""Metrics, which are pure functions of a log. Nothing here runs a simulation.

To add a built-in metric:

1. Write its function in the module of `builtin/` for its topic, with the helpers in `aggregation`,
   and decorate it with `base.metric`. The first line of its docstring is the description that users
   see, so it is a noun phrase.
2. Register it in pyproject.toml, under its function's name, in the entry-point group
   `recmarket.metrics`. Reinstall the package, so that `registry` finds the entry point.
3. Define it in docs/reference/metrics.md.

A plugin registers its metrics in the same group. A breakdown needs no code in the metric.
"""
