"""The flags of ezpz's examples. `ezpz-nb test` has a parser of its own."""

from __future__ import annotations

import argparse

from ezpz_nb import profile

_COUNTS = {
    "--tp": (1, "the tensor-parallel size"),
    "--pp": (1, "the pipeline-parallel size"),
    "--cp": (1, "the context-parallel size"),
    "--warmup": (5, "first steps that are left out of the results"),
    "--train-iters --train_iters": (200, "training steps"),
    "--log-freq --log_freq": (1, "log every Nth step"),
    "--print-freq --print_freq": (10, "print every Nth step"),
    "--batch-size": (128, "samples a rank and step"),
    "--input-size": (784, "features of a sample"),
    "--output-size": (10, "classes"),
    "--num-workers": (0, "data-loading processes a rank"),
}
_TEXTS = {
    "--backend": ("DDP", "DDP or deepspeed"),
    "--deepspeed_config": ("deepspeed_config.json", "DeepSpeed's config file"),
    "--dtype": ("bf16", "fp32, bf16 or fp16"),
    "--dataset": ("mnist", "the data set's name"),
    "--dataset-root": (None, "the data set's folder"),
}
_SWITCHES = {
    "--save-datasets": "save the table of metrics",
    "--no-distributed-history": "do not combine the ranks' metrics",
    "--compile": "use torch.compile",
}
_PRESETS = "debug s small m medium l large xl xlarge extra-large xxl xxlarge extra-extra-large xxxl xxxlarge"


def add_profiling_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags of `ezpz_nb.add_profiling_args`, and ezpz's `-p`, which that function leaves free."""
    profile.add_profiling_args(parser)
    parser.add_argument("-p", dest="pytorch_profiler", action="store_true", help="short for --profile")
    return parser


def build_test_parser(*, prog: str | None = None) -> argparse.ArgumentParser:
    """The flags and defaults of ezpz's smoke test. What they do is up to the script that reads them."""
    parser = argparse.ArgumentParser(
        prog, description="Train a small MLP.", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    for flags, (count, text) in _COUNTS.items():
        add(*flags.split(), type=int, default=count, help=text, metavar="N")
    for flag, (default, text) in _TEXTS.items():
        add(flag, default=default, help=text)
    for flag, text in _SWITCHES.items():
        add(flag, action="store_true", help=text)
    add("--layer-sizes", type=widths, default="512,256,128", help="the hidden layers' widths", metavar="N,N")
    add("--model", choices=[*_PRESETS.split(), "extra-extra-extra-large"], help="a preset of sizes")
    modes = ["default", "reduce-overhead", "max-autotune"]
    add("--compile-mode", choices=modes, default="default", help="torch.compile's mode")
    return add_profiling_args(parser)


def widths(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]
