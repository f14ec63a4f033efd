"""Compares variants: paired rounds, whole runs, intervals, decisions and the gate. Nothing here sends a request."""
