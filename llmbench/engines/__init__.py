"""Launches or attaches to a server, and speaks its dialect."""
