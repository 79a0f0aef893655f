"""Metrics to MLflow."""

from __future__ import annotations

import numbers
import os
import re
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ezpz_nb.dist import placement
from ezpz_nb.history.notices import describe_failed_start, explain, warn, warn_once
from ezpz_nb.history.settings import describe_environment, flatten, to_plain

_set_up: set[str] = set()  # the ids of the runs that setup_mlflow has opened


def setup_mlflow(
    project_name: str | None = None,
    config: Any = None,
    outdir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Start an MLflow run on rank 0, to which every History made afterwards logs, and return it.

    `options` go to `mlflow.start_run`. Returns None on other ranks, and, with a warning, if it cannot start.
    """
    if placement.get_rank() != 0:
        return None
    try:
        mlflow = import_module("mlflow")
        uri = _tracking_uri(outdir)
        if uri != mlflow.get_tracking_uri():
            mlflow.set_tracking_uri(uri)
        elif outdir is not None and uri != _database(outdir):
            warn(f"MLflow's tracking URI is set, so its run does not go to {outdir}.")
        if active_run(only_ours=True) and not options.get("nested"):  # a cell that runs again
            mlflow.end_run()
        if project_name:
            mlflow.set_experiment(project_name)
        run = mlflow.start_run(**options)
    except Exception as error:
        warn(describe_failed_start("MLflow", error))
        return None
    _set_up.add(run.info.run_id)
    _add_config(mlflow.MlflowClient(), run.info.run_id, to_plain(config))
    return run


def active_run(only_ours: bool = False) -> Any:
    """MLflow's open run, without importing MLflow. With `only_ours`, only one from `setup_mlflow`."""
    mlflow: Any = sys.modules.get("mlflow")
    run = mlflow.active_run() if hasattr(mlflow, "active_run") else None
    if run is None or (only_ours and run.info.run_id not in _set_up):
        return None
    return run


class MlflowSink:
    """Logs to the open MLflow run, or starts one, which it then also ends.

    It has a client of its own, since MLflow's open run belongs to the thread that opened it.
    """

    def __init__(
        self,
        project: str | None,
        config: Any,
        name: str | None,
        outdir: Path | None = None,
        earlier: tuple[str, str] | None = None,
    ) -> None:
        """`earlier` is the tracking URI and id of a run to go on in."""
        mlflow = import_module("mlflow")
        run = active_run()
        if earlier:
            uri, run_id = earlier
        elif run is not None:
            uri = mlflow.get_tracking_uri()
            run_id = run.info.run_id
        else:
            uri = _tracking_uri(outdir)
            run_id = ""
        self._client = mlflow.MlflowClient(uri)
        self._step = 0
        self._id = run_id or self._client.create_run(self._experiment(project), run_name=name).info.run_id
        self.owned = run is None or run.info.run_id != self._id
        if not earlier:
            _add_config(self._client, self._id, config)
        self.reopen = partial(MlflowSink, None, None, None, earlier=(uri, self._id))

    def log(self, row: dict[str, Any], step: int | None) -> None:
        if step is not None:
            self._step = step
        entities = import_module("mlflow.entities")
        now = int(time.time() * 1000)
        metrics = []
        tags = []
        for key, value in row.items():
            if isinstance(value, str):
                tags.append(entities.RunTag(_allowed_name(key), value))
            elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
                metrics.append(entities.Metric(_allowed_name(key), float(value), now, self._step))
            elif value is not None:
                warn_once(f"MLflow takes numbers and text, so it does not get {key!r}.")
        self._client.log_batch(self._id, metrics, tags=tags)

    def finish(self) -> None:
        if self.owned:
            self._client.set_terminated(self._id)

    def _experiment(self, project: str | None) -> str:
        if not project and os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


def _tracking_uri(outdir: str | os.PathLike[str] | None) -> str:
    """The tracking URI that the user has set, else a database in `outdir`, else MLflow's default."""
    mlflow = import_module("mlflow")
    if outdir is None or mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    Path(outdir).expanduser().mkdir(parents=True, exist_ok=True)
    return _database(outdir)


def _database(outdir: str | os.PathLike[str]) -> str:
    return f"sqlite:///{Path(outdir).expanduser().absolute() / 'mlflow.db'}"


def _allowed_name(key: Any) -> str:
    """Replace the characters for which MLflow would refuse the whole row."""
    return re.sub(r"[^\w\-. /]", "_", str(key))


def _add_config(client: Any, run_id: str, config: Any) -> None:
    entities = import_module("mlflow.entities")
    params = [entities.Param(_allowed_name(key), str(value)) for key, value in flatten(config)]
    tags = [entities.RunTag(f"environment.{key}", str(fact)) for key, fact in describe_environment().items()]
    try:
        client.log_batch(run_id, params=params, tags=tags)
    except Exception as error:  # a run's parameters cannot change
        warn(f"MLflow gets the metrics, but has refused the config: {explain(error)}")
