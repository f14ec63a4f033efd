"""Metrics, checks and comparisons. This package reads run folders and computes from them, and writes nothing."""
