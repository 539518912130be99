"""The built-in metrics, by topic. docs/reference/metrics.md defines each."""
