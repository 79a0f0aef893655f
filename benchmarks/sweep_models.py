"""The small architectures of `sweep.py`, from transformers, timm and torchvision, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

WORDS, LENGTH, CLASSES, ROWS = 48, 8, 5, 4


class Architecture(NamedTuple):
    make: Callable[[], torch.nn.Module]
    takes: str  # "text" or "images"
    side: int = 32  # of an image


def _language_model(kind: str, head: str = "CausalLM", **options: Any) -> torch.nn.Module:
    import transformers

    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **tokens, **options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def _from_timm(name: str, **options: Any) -> torch.nn.Module:
    import timm

    return timm.create_model(name, num_classes=CLASSES, **options)


def _from_torchvision(name: str, *arguments: Any, **options: Any) -> torch.nn.Module:
    import torchvision

    return getattr(torchvision.models, name)(*arguments, num_classes=CLASSES, **options)


def _text(kind: str, head: str = "CausalLM", **options: Any) -> Architecture:
    return Architecture(partial(_language_model, kind, head, **options), "text")


def _timm(name: str, side: int = 32, **options: Any) -> Architecture:
    return Architecture(partial(_from_timm, name, **options), "images", side)


def _torchvision(name: str, *arguments: Any, **options: Any) -> Architecture:
    return Architecture(partial(_from_torchvision, name, *arguments, **options), "images")


_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_GROUPED = {**_SIZES, "num_key_value_heads": 1, "head_dim": 8}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}

ARCHITECTURES = {
    "gpt2": _text("gpt2", n_embd=16, n_layer=2, n_head=2, n_positions=LENGTH),
    "llama": _text("llama", **_GROUPED),
    "qwen3": _text("qwen3", **_GROUPED),
    "gemma2": _text("gemma2", **_GROUPED),
    "mixtral": _text("mixtral", **_GROUPED, num_local_experts=2),
    "gpt_neox": _text("gpt_neox", **_SIZES),
    "opt": _text("opt", hidden_size=16, ffn_dim=32, num_hidden_layers=2, num_attention_heads=2),
    "mamba": _text("mamba", hidden_size=16, num_hidden_layers=1, state_size=4),
    "bert": _text("bert", "MaskedLM", **_SIZES),
    "deberta": _text("deberta-v2", "MaskedLM", **_SIZES),
    "t5": _text(
        "t5", "Seq2SeqLM", d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    ),
    "bart": _text("bart", "Seq2SeqLM", d_model=16, **_BART),
    "timm_vit": _timm("vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=2, drop_path_rate=0.1),
    "timm_convnext": _timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm_efficientnet": _timm("test_efficientnet", drop_rate=0.1),
    "timm_nfnet": _timm("test_nfnet"),
    "timm_resnet": _timm("test_resnet"),
    "timm_byobnet": _timm("test_byobnet"),
    "timm_swin": _timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=12,
        depths=(2, 1),
        num_heads=(1, 2),
    ),
    "mobilenet": _torchvision("mobilenet_v3_small", width_mult=0.25),
    "shufflenet": _torchvision("ShuffleNetV2", [1, 1, 1], [8, 8, 16, 16, 16]),
    "densenet": _torchvision("DenseNet", 4, (2, 2), 8, drop_rate=0.1),
    "vit": _torchvision("VisionTransformer", 32, 16, 1, 2, 16, 32, dropout=0.1),
    "swin": _torchvision("SwinTransformer", [4, 4], 8, [2, 1], [1, 2], [4, 4]),
}


def batch_for(name: str) -> dict[str, torch.Tensor]:
    """It comes from the rank's own random generator, which a restore must therefore bring back."""
    architecture = ARCHITECTURES[name]
    if architecture.takes == "text":
        words = torch.randint(3, WORDS, (ROWS, LENGTH))
        return {"input_ids": words, "labels": words}
    images = torch.randn(ROWS, 3, architecture.side, architecture.side)
    return {"images": images, "labels": torch.randint(CLASSES, (ROWS,))}


def loss_of(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    if "images" in batch:
        return torch.nn.functional.cross_entropy(model(batch["images"]).float(), batch["labels"])
    return model(**batch).loss
