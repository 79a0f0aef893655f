"""`%ezpz_metrics --list`: one row a run, with what it was given and where it has got to."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz_nb.history.settings import flatten, to_plain
from ezpz_nb.history.storage import runfile
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.session.metrics.dashboard import SeenRuns
from ezpz_nb.session.metrics.runs import headers, started_at
from ezpz_nb.session.output.target import current_output
from ezpz_nb.system.files import working_dir
from ezpz_nb.views.text import plain

if TYPE_CHECKING:
    import pandas as pd


def list_runs(seen: SeenRuns) -> pd.DataFrame:
    """Return each run's last values and then its config, in which the keys that differ come first."""
    import pandas as pd

    here = Path(working_dir())
    found = headers(seen)
    rows = [
        (
            header["name"],
            datetime.fromtimestamp(int(started_at(header))),
            header.get("world_size"),
            str(path.relative_to(here) if path.is_relative_to(here) else path),
        )
        for path, header in found.items()
    ]
    table = pd.DataFrame(rows, columns=["name", "started", "ranks", "path"])
    lasts = [_last(path) for path in found]
    configs = [_config(header) for header in found.values()]
    columns: dict[str, Any] = {"step": pd.array([step for step, _ in lasts], dtype="Int64")}
    if any("job" in header for header in found.values()):
        columns["job"] = pd.Series([header.get("job") for header in found.values()], dtype=object)

    def add(name: str, values: Any) -> None:
        while name in table or name in columns:
            name += "_"
        columns[name] = values

    metrics = dict.fromkeys(key for _, values in lasts for key in values)
    for key in sorted(metrics, key=lambda key: key != "loss"):  # loss comes first
        add(key, pd.Series([values.get(key) for _, values in lasts], dtype=float))
    config_keys = dict.fromkeys(key for config in configs for key in config)
    settings = {key: [config.get(key) for config in configs] for key in config_keys}
    for key in sorted(settings, key=lambda key: _are_all_equal(settings[key])):
        # Beside a missing value, pandas would make floats of whole numbers, and round a seed.
        has_one_type = len({type(value) for value in settings[key]}) == 1
        column = pd.Series(settings[key], dtype=None if has_one_type else object)
        add(f"config.{key}" if key in metrics else key, column)
    return pd.concat([table.drop(columns="path"), pd.DataFrame(columns), table["path"]], axis=1)


def _are_all_equal(values: list[Any]) -> bool:
    return len({repr(value) for value in values}) == 1


def _config(header: dict[str, Any]) -> dict[str, Any]:
    """The run's own config wins over the parameters that its job was given."""
    parts = header.get("parameters") or None, header.get("config")
    return {key: value for part in parts for key, value in flatten(to_plain(part))}


def _last(path: Path) -> tuple[int | None, dict[str, Any]]:
    try:
        return runfile.read_last(path)
    except UsageError:
        text = f"{plain(path)} is damaged, so its last values are left out: --run says where.\n"
        current_output().write(text, "stderr")
        return None, {}
