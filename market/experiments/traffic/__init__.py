"""What a real shop's history says about the precision of an A/B test."""
