"""Declarative workload replay for LLM servers.

The names in `__all__` are the public Python API, described in docs/python.md. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

from llmbench.core.errors import UserError

if TYPE_CHECKING:
    from llmbench.api import (
        Comparison,
        Conversation,
        Profile,
        Run,
        Sweep,
        Trend,
        Turn,
        compare,
        gate,
        import_result,
        open_run,
        open_sweep,
        plan,
        profile,
        rerun,
        resume,
        run,
        sweep,
        trend,
    )

__all__ = [
    "Comparison",
    "Conversation",
    "Profile",
    "Run",
    "Sweep",
    "Trend",
    "Turn",
    "UserError",
    "compare",
    "gate",
    "import_result",
    "open_run",
    "open_sweep",
    "plan",
    "profile",
    "rerun",
    "resume",
    "run",
    "sweep",
    "trend",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports the API on first use, because every worker and engine process also imports this package."""
        if name not in __all__:
            raise AttributeError(f"module 'llmbench' has no attribute {name!r}")
        from llmbench import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__
