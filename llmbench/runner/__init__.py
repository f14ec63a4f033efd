"""Runs jobs: one run, a sweep of them, or a search for capacity."""
