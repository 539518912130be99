"""`market.ope`: off-policy estimators beside the true values, which only a simulator has."""
