"""Experiments: several conditions, each run on the same seeds, and their analysis.

`runner.run_experiment` runs any experiment through `execution`, and returns an `ExperimentResult`,
which `storage` saves. Each kind of experiment (`comparison`, `ab_test`, `off_policy`) adds its
design, the typed findings that follow from the result, and a verdict that puts them into words.
`tuning` runs a sequence of comparisons.
"""
