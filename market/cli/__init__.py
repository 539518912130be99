"""The `recmarket` command. Each command is a thin shell over a Python call.

Commands import what they need when they run, so that `--help` and short commands start quickly.
"""
