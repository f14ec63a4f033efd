"""Takes the client's files from the repository's root, or from beside this file in an unpacked sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLACES_IN_WHEEL = {
    "llmbench": "llmbench",
    "hydra_plugins": "hydra_plugins",
    "conf": "llmbench/conf",
    "traces": "llmbench/traces",
    "LICENSE": "llmbench/LICENSE",
}


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        source = here if (here / "llmbench").is_dir() else here.parent
        for name, place in PLACES_IN_WHEEL.items():
            build_data["force_include"][str(source / name)] = place if self.target_name == "wheel" else name
