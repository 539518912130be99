"""Strategies that run the models of third-party recommender libraries."""
