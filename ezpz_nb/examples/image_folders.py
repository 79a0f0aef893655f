"""Reads images from one folder for each class, as ImageNet is usually stored. This needs torchvision."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from PIL import Image
from torchvision import datasets, transforms

from ezpz_nb.protocol.errors import UsageError

_SIZE = 224
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)


class ClassFolders(datasets.ImageFolder):
    """A test split takes the training split's `indices`, since it may lack some of the classes."""

    shape = (3, _SIZE, _SIZE)

    def __init__(self, root: Path, indices: dict[str, int] | None) -> None:
        self._indices = indices
        if indices is None:
            crop = [transforms.RandomResizedCrop(_SIZE), transforms.RandomHorizontalFlip()]
        else:
            crop = [transforms.Resize(256), transforms.CenterCrop(_SIZE)]
        steps = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(_MEAN, _STD)])
        try:
            super().__init__(str(root), steps, loader=_open_image, is_valid_file=_is_image)
        except FileNotFoundError as error:
            raise UsageError(f"{root} has a class with no images: {error}") from None

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        # Jupyter leaves .ipynb_checkpoints, and a Mac's archives leave __MACOSX.
        folders = [entry.name for entry in os.scandir(directory) if entry.is_dir()]
        names = sorted(name for name in folders if not name.startswith((".", "__")))
        if not names:
            raise UsageError(f"{directory} has no folders: sort its images into one folder a class.")
        indices = self._indices or {name: index for index, name in enumerate(names)}
        for name in names:
            if name not in indices:
                raise UsageError(f"{Path(directory, name)} is a class that the training images lack.")
        return names, {name: indices[name] for name in names}


def _is_image(path: str) -> bool:
    file = Path(path)
    hidden = file.name.startswith(".") or file.parent.name.startswith(".")
    return not hidden and file.suffix.lower() in datasets.folder.IMG_EXTENSIONS


def _open_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except OSError as error:
        raise UsageError(f"{path} is cut off or is not an image ({error}): delete or replace it.") from None
