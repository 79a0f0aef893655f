"""`export_model`: a model's whole weights in its own format, from any wrapper."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from tqdm import tqdm

from ezpz_nb.backends import checkpoint, export_folder, modules
from ezpz_nb.backends.meeting import meet, once_among_callers
from ezpz_nb.backends.unsharding import is_unsharded
from ezpz_nb.backends.whole_tensors import WholeTensors
from ezpz_nb.dist import mesh, placement
from ezpz_nb.frameworks import pretrained
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.state.digests import digest_text

_LAYER = re.compile(r".*?\.[0-9]+\.")  # such as `model.layers.7.`


def export_model(model: nn.Module, path: str | os.PathLike[str], *, max_shard_size: int = 10**9) -> Path:
    """Write the model's whole weights to a folder, and return its path. Collective for a sharded model.

    A model that has `save_pretrained` gets the files that `from_pretrained` loads, and a PEFT model only its
    adapters. Any other gets `model.safetensors`, or the file that `path` names if it ends in `.safetensors`.
    Weights are gathered and written in parts of about `max_shard_size` bytes. Other files in the folder stay.
    """
    modules.require_module(model)
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise UsageError(f"An export's path must name a folder, not {path!r}.")
    if not isinstance(max_shard_size, (int, float)) or not max_shard_size >= 1:
        raise UsageError(f"max_shard_size is a number of bytes, such as 10**9, not {max_shard_size!r}.")
    if is_unsharded(model):
        raise UsageError(
            "export_model gathers the weights itself: call it after the unsharded block, on all ranks."
        )
    if mesh.layout().size("pp") > 1:
        raise UsageError(
            "Each stage of a pipeline has only its own layers: load their weights into a whole model in a "
            "process without stages, and export that."
        )
    export = _Export(WholeTensors(model), Path(path).expanduser().absolute(), max_shard_size)
    if export.tensors.needs_all_ranks:
        export.require_same_on_all_ranks()
        export.write()
    else:
        once_among_callers(export.write, export.path)
    return Path(path).expanduser()


class _Export:
    def __init__(self, tensors: WholeTensors, path: Path, part_size: float) -> None:
        self.tensors = tensors
        self.path = path
        self._plain, self._state = tensors.plain, tensors.state
        self._is_one_file = path.suffix == ".safetensors" and not path.is_dir()
        self._folder = path.parent if self._is_one_file else path
        self._has_adapters = pretrained.has_adapters(self._plain)
        self._is_whole_transformer = pretrained.is_transformer(self._plain) and not self._has_adapters
        self._check_model()
        self._parts = _split(self._state, float("inf") if self._is_one_file else part_size)

    def _check_model(self) -> None:
        kind = type(self._plain).__name__
        if self._is_one_file and pretrained.has_own_format(self._plain):
            raise UsageError(f"A {kind} is exported as several files: give the path of a folder.")
        if not self._state:
            raise UsageError(f"This {kind} has no weights to export.")
        for name, value in self._state.items():
            if not isinstance(value, torch.Tensor):
                raise UsageError(
                    f"{name} in the model's state_dict is a {type(value).__name__}, and safetensors holds "
                    "only tensors: use torch.save, inside `with ezpz.unsharded(model):` if it is sharded."
                )
            has_no_values = value.is_meta or nn.parameter.is_lazy(value)
            if has_no_values and not self.tensors.is_sharded(name):
                raise UsageError(
                    f"{name} has no values to export: run a lazy model once, or load its weights."
                )

    def require_same_on_all_ranks(self) -> None:
        outline = [(name, tuple(each.shape), str(each.dtype)) for name, each in self._state.items()]
        own = (str(self.path), digest_text(repr([outline, self._parts])))
        paths, digests = zip(*meet("export_model() of a sharded model", own))
        if len(set(digests)) > 1:
            raise UsageError("The ranks have different models: give export_model the same on every rank.")
        if len(set(paths)) > 1:
            raise UsageError(
                f"The ranks give different paths, such as {min(paths)} and {max(paths)}: an export is one "
                "folder, so give the same on every rank."
            )

    def write(self) -> None:
        with ExitStack() as stack:
            draft = self._on_writer(self._begin, stack)
            if self._has_adapters:
                self._write_adapters(draft)
            elif pretrained.has_own_format(self._plain) and not self._is_whole_transformer:
                gathered = self.tensors.gather(list(self._state))
                self._on_writer(self._save_pretrained, gathered, draft)
            else:
                self._write_in_parts(draft)
            self._on_writer(export_folder.publish, draft, self._folder)
            self._on_writer(stack.close)

    def _on_writer(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call it on the rank that writes. All ranks that take part get its result, or its error."""
        doing = f"export the model to {self.path}"
        return checkpoint.together(lambda: action(*arguments), doing, self.tensors.needs_all_ranks, True)

    def _begin(self, stack: ExitStack) -> Path:
        writes_config = pretrained.has_own_format(self._plain) and not self._has_adapters
        export_folder.check_folder(self._folder, writes_config, self._is_whole_transformer)
        return stack.enter_context(export_folder.drafting(self._folder))

    def _write_adapters(self, draft: Path) -> None:
        """The frozen model is not gathered. PEFT says what else it saves, once it has the adapters."""
        gathered = self.tensors.gather(
            [name for name in self._state if pretrained.is_in_adapter(self._plain, name)]
        )
        others = self._on_writer(self._saved_besides, gathered)
        gathered.update(self.tensors.gather(others))
        self._on_writer(self._save_pretrained, gathered, draft)

    def _saved_besides(self, gathered: dict[str, torch.Tensor]) -> list[str]:
        model = self.tensors.filled(gathered)
        names = pretrained.saved_with_adapters(model, model.state_dict(keep_vars=True))
        return [name for name in names if name not in gathered]

    def _save_pretrained(self, gathered: dict[str, torch.Tensor], draft: Path) -> None:
        pretrained.save(self.tensors.filled(gathered), draft)

    def _write_in_parts(self, draft: Path) -> None:
        is_quiet = len(self._parts) == 1 or (self.tensors.needs_all_ranks and placement.current().rank > 0)
        for number, names in enumerate(tqdm(self._parts, "export", unit=" parts", disable=is_quiet)):
            name = self.path.name if self._is_one_file else export_folder.part_name(number, len(self._parts))
            self._on_writer(self._write_part, self.tensors.gather(names), draft / name)
        if len(self._parts) > 1:
            self._on_writer(_write_index, draft)

    def _write_part(self, part: dict[str, torch.Tensor], file: Path) -> None:
        if not self._is_whole_transformer:
            save_file(_without_sharing(part), file, metadata={"format": "pt"})
            return
        # transformers drops tied weights, and gives the others the names that its checkpoints have.
        folder = file.parent / "part"
        pretrained.save(self._plain, folder, part)
        (folder / export_folder.WEIGHTS).rename(file)
        for setting in folder.iterdir():
            setting.replace(file.parent / setting.name)
        folder.rmdir()


def _split(state: dict[str, torch.Tensor], most_bytes: float) -> list[list[str]]:
    """Divide the names into parts. Tied weights stay together, and so do those of one numbered layer.

    The format of a model of transformers may join several tensors of a layer into one.
    """
    layers: dict[str, list[str]] = {}
    sizes: Counter[str] = Counter()
    layer_of_tensor: dict[int, str] = {}
    for name, tensor in state.items():
        if id(tensor) not in layer_of_tensor:
            numbered = _LAYER.match(name)
            layer_of_tensor[id(tensor)] = numbered.group() if numbered else name.rpartition(".")[0]
            sizes[layer_of_tensor[id(tensor)]] += tensor.numel() * tensor.element_size()
        layers.setdefault(layer_of_tensor[id(tensor)], []).append(name)
    parts: list[list[str]] = []
    filled = 0
    for layer, names in layers.items():
        if not parts or filled + sizes[layer] > most_bytes:
            parts.append([])
            filled = 0
        parts[-1] += names
        filled += sizes[layer]
    return parts


def _without_sharing(part: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, and `load_state_dict` wants every name."""
    seen = set()
    separate = {}
    for name, tensor in part.items():
        address = tensor.untyped_storage().data_ptr()
        is_shared = address in seen
        seen.add(address)
        separate[name] = tensor.clone().contiguous() if is_shared else tensor.contiguous()
    return separate


def _write_index(draft: Path) -> None:
    files = sorted(draft.glob("*.safetensors"))
    weight_map = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            weight_map.update(dict.fromkeys(opened.keys(), file.name))
    index = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": weight_map}
    (draft / export_folder.INDEX).write_text(json.dumps(index, indent=2) + "\n")
