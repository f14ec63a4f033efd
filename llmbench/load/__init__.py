"""Sends a plan and times the replies."""
