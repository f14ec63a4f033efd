"""Metrics, checks and comparisons: pure functions of saved runs."""
