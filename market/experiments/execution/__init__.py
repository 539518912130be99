"""Executing a study's runs, on this machine or on a cluster, and reusing finished runs."""
