"""`market.compare`: strategies, times varied values, times seeds."""
