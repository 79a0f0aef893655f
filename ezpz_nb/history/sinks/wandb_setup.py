"""Start a Weights & Biases run."""

from __future__ import annotations

import netrc
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ezpz_nb.dist import placement
from ezpz_nb.dist.options import env_flag, positive_number
from ezpz_nb.history.notices import describe_failed_start, explain, warn
from ezpz_nb.history.settings import describe_environment, to_plain


def active_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _mode() -> str:
    return os.environ.get("WANDB_MODE", "").strip().lower()


def is_disabled() -> bool:
    return env_flag("WANDB_DISABLED") or _mode() == "disabled"


def verify_wandb() -> bool:
    """Whether a W&B run could start: it is installed, not disabled, and offline or logged in."""
    if is_disabled() or not (sys.modules.get("wandb") or find_spec("wandb")):
        return False
    offline = _mode() in ("offline", "dryrun")
    if offline or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    # `wandb login` stores the key in .netrc. That is read directly, because asking W&B would make it
    # read its settings before the script has set them.
    server = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    try:
        logins = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc")
    except (OSError, netrc.NetrcParseError):
        return False
    return logins.authenticators(server) is not None


def setup_wandb(
    project_name: str | None = None,
    entity: str | None = None,
    config: Any = None,
    outdir: str | os.PathLike[str] | None = None,
    init_timeout: float = 300,
    *,
    dir: str | os.PathLike[str] | None = None,
    start_method: str | None = None,
) -> Any:
    """Start a W&B run on rank 0, to which every History made afterwards logs, and return it.

    Returns None on other ranks, when W&B is disabled, and, with a warning, when it cannot start.
    `dir` is W&B's name for `outdir`, and overrides it. Only an older W&B has a `start_method`.
    """
    seconds = positive_number(init_timeout, "init_timeout")
    if is_disabled() or placement.get_rank() != 0:
        return None
    folder = outdir if dir is None else dir
    try:
        return start_run(
            project_name,
            to_plain(config),
            entity=entity,
            outdir=None if folder is None else os.path.expanduser(folder),
            init_timeout=seconds,
            start_method=start_method,
        )
    except Exception as error:
        warn(describe_failed_start("W&B", error))
        return None


def start_run(
    project: str | None,
    config: Any,
    name: str | None = None,
    entity: str | None = None,
    outdir: str | os.PathLike[str] | None = None,
    init_timeout: float = 300,
    run_id: str | None = None,
    start_method: str | None = None,
) -> Any:
    wandb: Any = import_module("wandb")

    for variable in ("WB_PROJECT", "WANDB_PROJECT", "WB_PROJECT_NAME"):
        project = project or os.environ.get(variable)
    if outdir is not None:
        Path(outdir).mkdir(parents=True, exist_ok=True)
    tensorboard_dir = os.environ.get("TENSORBOARD_DIR")
    if tensorboard_dir and not wandb.patched["tensorboard"]:
        try:
            wandb.tensorboard.patch(root_logdir=tensorboard_dir)
        except Exception as error:
            warn(f"W&B will not follow TENSORBOARD_DIR: {explain(error)}")
    settings = {"init_timeout": init_timeout, "console": "off"}
    if start_method is not None and hasattr(wandb.Settings(), "start_method"):
        settings["start_method"] = start_method
    elif start_method is not None:
        warn(f"W&B {wandb.__version__} has no start_method, and starts in its own way: leave it out.")
    resume_options = {"id": run_id, "resume": "allow"} if run_id else {}
    run = wandb.init(
        project=project,
        entity=entity,
        name=name,
        dir=outdir,
        settings=wandb.Settings(**settings),
        **resume_options,
    )
    run.config.update({"environment": describe_environment()}, allow_val_change=True)
    add_config(run, config)
    return run


def add_config(run: Any, config: Any) -> None:
    if config is not None:
        run.config.update(config if isinstance(config, dict) else {"config": config}, allow_val_change=True)
