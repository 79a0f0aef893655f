"""The names of the data sets. This needs no torch, so that a bad flag is refused at once."""

from __future__ import annotations

import re

from ezpz_nb.protocol.errors import UsageError

IDX_SETS = ("MNIST", "FashionMNIST")
FOLDER_SETS = ("OpenImages", "ImageNet", "ImageNet1k")
DATASETS = (*IDX_SETS, "digits", *FOLDER_SETS)


def read_dataset_name(text: str) -> str:
    """`fashion-mnist` is FashionMNIST."""
    for name in DATASETS:
        if re.sub(r"[-_ ]", "", text.lower()) == name.lower():
            return name
    raise UsageError(f"Unknown data set {text!r}: choose {', '.join(DATASETS)}.")
