"""k-nearest-neighbor collaborative filtering: similarity, neighbor search and score aggregation."""
