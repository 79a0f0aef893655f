"""The examples' data. Nothing here touches the network unless `download` is true."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, TensorDataset

from ezpz_nb.examples import command, idx
from ezpz_nb.examples.names import IDX_SETS
from ezpz_nb.protocol.errors import UsageError

_DEFAULT_ROOT = "data"
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Data:
    """Samples are pairs of a float tensor of `shape` and a class index."""

    name: str
    train: Any
    test: Any
    shape: tuple[int, ...]
    classes: int
    source: str

    def __str__(self) -> str:
        return (
            f"{self.name}, {self.source}: {len(self.train)} training and {len(self.test)} test samples of "
            f"{'x'.join(map(str, self.shape))}, in {self.classes} classes"
        )


def load(name: str, root: str | os.PathLike[str] | None, download: bool) -> Data:
    """Collective: read a data set on every rank, after rank 0 has downloaded what is missing."""
    if download and name in IDX_SETS:
        command.on_every_rank(
            lambda: idx.download(name, _idx_folder(name, root)), "download", first_only=True
        )
    return command.on_every_rank(lambda: read(name, root, download), f"read {name}")


def read(name: str, root: str | os.PathLike[str] | None = None, download: bool = False) -> Data:
    if name in IDX_SETS:
        return _from_idx(name, _idx_folder(name, root))
    if name == "digits":
        if root is not None or download:
            raise UsageError("digits comes with scikit-learn: give it no folder, and no --download.")
        return _digits()
    if download:
        raise UsageError(f"--download cannot fetch {name}: get it from its publisher, and name its folder.")
    return _from_folders(name, _root(root))


def synthetic(features: int, classes: int, seed: int) -> Data:
    """Noisy points around one centre a class: a task that a working set-up learns in a few steps."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, features, generator=generator) * (4 / features**0.5)
    labels = torch.randint(classes, (9216,), generator=generator)
    points = centres[labels] + torch.randn(len(labels), features, generator=generator)
    train = TensorDataset(points[:8192], labels[:8192])
    test = TensorDataset(points[8192:], labels[8192:])
    return Data("synthetic", train, test, (features,), classes, f"generated from seed {seed}")


def _root(root: str | os.PathLike[str] | None) -> Path:
    return Path(_DEFAULT_ROOT if root is None else root).expanduser().absolute()


def _idx_folder(name: str, root: str | os.PathLike[str] | None) -> Path:
    system = [_DEBIAN_FASHION] if root is None and name == "FashionMNIST" else []
    return idx.choose_folder([*idx.folders(name, _root(root)), *system])


class _Bytes(Dataset):
    """Images stay bytes until they are used, since every rank holds all of them."""

    def __init__(self, images: Any, labels: Any, mean: float, spread: float) -> None:
        self.images = torch.from_numpy(images)[:, None]
        self.labels = labels.tolist()
        self.mean = mean
        self.spread = spread  # the standard deviation

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        images = (self.images[indices].float() - self.mean) / self.spread
        return [(image, self.labels[index]) for image, index in zip(images, indices)]


def _from_bytes(name: str, train: tuple[Any, Any], test: tuple[Any, Any], source: str) -> Data:
    train_images, train_labels = train
    test_images, test_labels = test
    sample = train_images[:2000]
    mean = float(sample.mean())
    std = float(sample.std()) or 1.0
    return Data(
        name=name,
        train=_Bytes(train_images, train_labels, mean, std),
        test=_Bytes(test_images, test_labels, mean, std),
        shape=(1, *train_images.shape[1:]),
        classes=int(max(train_labels.max(), test_labels.max())) + 1,
        source=source,
    )


def _from_idx(name: str, folder: Path) -> Data:
    files = []
    for stem in idx.FILES:
        file = idx.locate(stem, folder)
        if file is None:
            debian = ", install Debian's dataset-fashion-mnist" if name == "FashionMNIST" else ""
            raise UsageError(
                f"{name} is missing: expected {folder / stem}, plain or with .gz. Name the folder that has "
                f"it{debian}, add --download, or try --dataset digits."
            )
        files.append(file)
    train = idx.read_split(files[0], files[1])
    test = idx.read_split(files[2], files[3])
    if train[0].shape[1:] != test[0].shape[1:]:
        raise UsageError(f"{files[0]} and {files[2]} have images of different sizes: take both from one set.")
    return _from_bytes(name, train, test, f"from {folder}")


def _digits() -> Data:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UsageError("digits needs scikit-learn: run pip install scikit-learn.") from None
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0)).numpy()
    images = digits.images[order].astype("uint8")
    labels = digits.target[order]
    train = images[360:], labels[360:]
    test = images[:360], labels[:360]
    return _from_bytes("digits", train, test, "from scikit-learn")


def _from_folders(name: str, root: Path) -> Data:
    places = [root / name, root / name.lower(), root, root / "ILSVRC" / "Data" / "CLS-LOC"]
    base = next((place for place in places if (place / "train").is_dir()), None)
    if base is None:
        raise UsageError(f"{name} is missing: expected {root / 'train'}, with one folder of images a class.")
    held_out = next(
        (base / split for split in ("val", "validation", "test") if (base / split).is_dir()), None
    )
    if held_out is None:
        raise UsageError(f"{name} has no test images: expected {base / 'val'}, with one folder a class.")
    try:
        from ezpz_nb.examples.image_folders import ClassFolders
    except ImportError as error:
        raise UsageError(f"{name} needs torchvision ({error}): run pip install torchvision.") from None
    train = ClassFolders(base / "train", None)
    test = ClassFolders(held_out, train.class_to_idx)
    return Data(name, train, test, train.shape, len(train.classes), f"from {base}")
