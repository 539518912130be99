"""Fitting a market to an imported history, and checking the fit by backtests."""
