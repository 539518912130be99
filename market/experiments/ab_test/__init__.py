"""`market.abtest`: simulated A/B tests, beside the true effect that they try to find."""
