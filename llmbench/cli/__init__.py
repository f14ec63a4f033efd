"""The command line: Hydra overrides, or a verb."""

from llmbench.cli.entry import main

__all__ = ["main"]
