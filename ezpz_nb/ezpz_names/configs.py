"""Reading a DeepSpeed config, as ezpz does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ezpz_nb.job.queries import PathLike
from ezpz_nb.protocol.errors import UsageError


def load_ds_config(fpath: PathLike | None = None) -> dict[str, Any]:
    """The contents of a JSON file, or of a YAML file, which needs PyYAML."""
    if fpath is None:
        raise UsageError(
            'There is no default DeepSpeed config: name a file, or use get_backend("deepspeed").'
        )
    if Path(fpath).suffix.lower() not in (".yaml", ".yml"):
        from ezpz_nb.backends.deepspeed_config import read_config

        return read_config(fpath)
    try:
        import yaml  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(f"{fpath} needs PyYAML: run pip install pyyaml, or use JSON.") from None
    try:
        config = yaml.safe_load(Path(fpath).expanduser().read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the DeepSpeed config {fpath}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"The DeepSpeed config {fpath} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"The DeepSpeed config {fpath} must hold one YAML mapping.")
    return config
