"""Evaluation outside a study: off-policy estimates, offline scores, validation and previews."""
