"""Models of transformers and PEFT, and others that have `save_pretrained`: how they generate and are saved.

The functions that save take a plain copy of the model, whose sharded tensors are on the meta device.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ezpz_nb.compat.kinds import is_kind


@contextmanager
def generating_independently(model: Any) -> Iterator[None]:
    """transformers keeps ranks in step at each token if FSDP has marked the model, so remove that mark."""
    generators = [each for each in model.modules() if is_kind(each, "transformers", "GenerationMixin")]
    marked = [each for each in generators if "_is_fsdp_managed_module" in vars(each)]
    try:
        for module in marked:
            module._is_fsdp_managed_module = False
        yield
    finally:
        for module in marked:
            module._is_fsdp_managed_module = True


def has_own_format(model: Any) -> bool:
    return callable(getattr(type(model), "save_pretrained", None))


def is_transformer(model: Any) -> bool:
    return is_kind(model, "transformers", "PreTrainedModel")


def has_adapters(model: Any) -> bool:
    return is_kind(model, "peft", "PeftModel") or bool(vars(model).get("_hf_peft_config_loaded"))


def is_in_adapter(model: Any, tensor_name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(tensor_name.split("."))


def saved_with_adapters(model: Any, state: dict[str, Any]) -> list[str]:
    """Return the names of all that PEFT is going to save, which may include biases and embeddings."""
    from peft import get_peft_model_state_dict

    saved: list[Any] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # saving gives the same warnings
        for adapter in model.peft_config:
            saved += get_peft_model_state_dict(model, dict(state), adapter).values()
    ids = set(map(id, saved))
    return [name for name, value in state.items() if id(value) in ids]


def save(model: Any, folder: Path, state: dict[str, Any] | None = None) -> None:
    """Call `save_pretrained` on this rank alone. A model of transformers can save just a part, `state`."""
    if not is_transformer(model):
        model.save_pretrained(str(folder))
        return
    from transformers.utils import logging

    model.config = copy.deepcopy(model.config)  # saving changes it, and the original model shares it
    vars(model.config).pop("distributed_config", None)  # with this, saving has collectives
    model.should_save_on_this_rank = lambda is_main_process: True  # otherwise only rank 0 can save
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():  # there would be a bar for each part
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        model.save_pretrained(str(folder), state_dict=state, max_shard_size=2**62)
