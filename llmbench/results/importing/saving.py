"""Saves another tool's result as a run folder."""

import hashlib
import math
from typing import Any

import msgspec

from llmbench.core.paths import installed_version
from llmbench.core.records import Imported, Provenance, Record
from llmbench.core.redaction import mask_config
from llmbench.core.run_folder import RunFolder, append_lines
from llmbench.results.importing.foreign import Foreign

TIME_NOTE = "The file holds no time, so the run is dated by when the file last changed."


def config_of(result: Foreign) -> dict[str, Any]:
    """It holds only what the file says."""
    is_all_at_once = result.rate is None and result.concurrency is None
    load = {
        "name": "imported",
        "rate": math.inf if is_all_at_once else result.rate,
        "concurrency": result.concurrency,
    }
    config: dict[str, Any] = mask_config(
        {
            "engine": {"name": result.server.get("name")}
            | {key: result.server.get(key) for key in ("model", "url")},
            "workload": load | _without_blanks(result.workload),
            "sampling": {"logit_bias": None},
            "mlflow": {"tags": result.tags},
        }
    )
    return config


def save_result(result: Foreign, folder: RunFolder, command: list[str], repeat: int) -> None:
    config = config_of(result)
    workload = msgspec.json.encode(config["workload"], order="sorted")
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.write_config(config | {"repeat": repeat})
    append_lines(folder.requests_path, _from_zero(result.records))
    folder.write_provenance(
        Provenance(
            started_unix_s=result.started_unix_s or 0,
            command=command,
            versions={"llmbench": installed_version()}
            | ({result.tool: result.version} if result.version else {}),
            hardware={},
            engine=mask_config(_without_blanks(result.server)),
            data={
                "name": f"the prompts of {result.tool}",
                "notes": [] if result.has_own_time else [TIME_NOTE],
            },
            plan_hash=hashlib.sha256(workload).hexdigest(),
            planned_requests=None,
            open_loop=result.rate is not None,
            synthetic=False,
            state="killed" if result.is_cancelled else "finished",
            stop_reason=f"{result.tool} was cancelled" if result.is_cancelled else None,
            imported=Imported(result.tool, result.version, _without_blanks(result.figures)),
        )
    )


def _from_zero(records: list[Record]) -> list[Record]:
    """Each tool has a clock of its own, and a run's times count from its first request."""
    origin_s = min((each.scheduled_s for each in records if each.scheduled_s is not None), default=0)
    for record in records:
        for name in ("scheduled_s", "sent_s", "ended_s"):
            if (at_s := getattr(record, name)) is not None:
                setattr(record, name, round(at_s - origin_s, 6))
    return sorted(records, key=lambda each: each.scheduled_s or 0)


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_blanks(each) for key, each in value.items() if each not in (None, [], {})}
    return list(map(_without_blanks, value)) if isinstance(value, list) else value
