"""ezpz's image loaders, over the examples' data. Every rank calls them.

Each returns `{"train": {"data", "loader", "sampler"}, "test": ...}`. With one rank, the sampler is None.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ezpz_nb import dist
from ezpz_nb.dist import devices, mesh
from ezpz_nb.dist.logs import notice
from ezpz_nb.dist.options import normalize_dtype, whole_number
from ezpz_nb.examples import command, datasets, idx
from ezpz_nb.job.queries import PathLike
from ezpz_nb.protocol.errors import UsageError

Splits = dict[str, dict[str, Any]]
_DEFAULT_OUTDIR = ".cache/ezpz/data/vision"  # ezpz's, so that what it downloaded is found


def get_mnist(
    train_batch_size: int = 128,
    test_batch_size: int = 128,
    num_replicas: int | None = None,
    rank: int | None = None,
    outdir: PathLike | None = None,
    num_workers: int = 1,
    download: bool = True,
    pin_memory: bool = True,
) -> Splits:
    """MNIST, from `outdir/data/mnist` or `outdir`. Rank 0's `download` decides whether to fetch it."""
    dist.setup_torch()
    share = _share(num_replicas, rank)
    candidates = []
    for root in _roots(outdir, "mnist"):
        candidates += idx.folders("MNIST", root)
    folder = idx.choose_folder(candidates)

    def fetch() -> None:
        if download:
            idx.download("MNIST", folder)
        elif not all(idx.locate(name, folder) for name in idx.FILES):
            raise UsageError(f"MNIST is missing: put its four IDX files in {folder}, or pass download=True.")

    command.on_every_rank(fetch, "download MNIST", first_only=True)
    data = datasets.load("MNIST", folder, download=False)
    for split in (data.train, data.test):
        # MNIST's customary mean and standard deviation, which ezpz's trained weights expect.
        split.mean = 0.1307 * 255
        split.spread = 0.3081 * 255
    sizes = train_batch_size, test_batch_size
    return _splits(data.train, data.test, sizes, share, True, pin_memory, num_workers=num_workers)


def get_imagenet(
    train_batch_size: int = 128,
    test_batch_size: int = 128,
    outdir: PathLike | None = None,
    num_workers: int = 1,
    shuffle: bool = True,
    pin_memory: bool = True,
) -> Splits:
    """Images in `train/<class>` and `val/<class>`, under `outdir/data/imagenet` or `outdir`."""
    sizes = train_batch_size, test_batch_size
    return _from_folders("ImageNet", sizes, outdir, num_workers, False, shuffle, pin_memory)


def get_imagenet1k(
    train_batch_size: int = 128,
    test_batch_size: int = 128,
    outdir: PathLike | None = None,
    num_workers: int = 1,
    download: bool = False,
    shuffle: bool = True,
    pin_memory: bool = True,
) -> Splits:
    """As `get_imagenet`, from `outdir/data/imagenet1k`. A `download` that is needed is refused."""
    sizes = train_batch_size, test_batch_size
    return _from_folders("ImageNet1k", sizes, outdir, num_workers, download, shuffle, pin_memory)


def get_openimages(
    train_batch_size: int = 128,
    test_batch_size: int = 128,
    outdir: PathLike | None = None,
    num_workers: int = 1,
    download: bool = False,
    shuffle: bool = True,
    pin_memory: bool = True,
) -> Splits:
    """As `get_imagenet1k`, from `outdir/data/openimages`."""
    sizes = train_batch_size, test_batch_size
    return _from_folders("OpenImages", sizes, outdir, num_workers, download, shuffle, pin_memory)


def get_fake_data(
    img_size: int,
    batch_size: int,
    num_workers: int = 1,
    pin_memory: bool = True,
    drop_last: bool = True,
    shuffle: bool = True,
    dtype: str | torch.dtype | None = None,
) -> Splits:
    """Colour images of noise in 1,000 classes: a million to train on, and 10,000 to test."""
    side = whole_number(img_size, "img_size")
    kind = dtype if isinstance(dtype, torch.dtype) else getattr(torch, normalize_dtype(dtype or "fp32"))
    dist.setup_torch()
    train = _Noise(range(1_000_000), side, kind)
    test = _Noise(range(1_000_000, 1_010_000), side, kind)
    options = {"num_workers": num_workers, "drop_last": drop_last}
    return _splits(train, test, (batch_size, batch_size), _share(), shuffle, pin_memory, **options)


class _Noise(Dataset):
    def __init__(self, seeds: range, side: int, dtype: torch.dtype) -> None:
        self.seeds = seeds
        self.side = side
        self.dtype = dtype

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        seed = self.seeds[index]
        image = torch.randn(3, self.side, self.side, generator=torch.Generator().manual_seed(seed))
        return image.to(self.dtype), torch.tensor(seed % 1000)


def _roots(outdir: PathLike | None, name: str) -> list[Path]:
    root = Path(_DEFAULT_OUTDIR if outdir is None else outdir).expanduser().absolute()
    return [root / "data" / name, root]


def _from_folders(
    name: str,
    sizes: tuple[int, int],
    outdir: PathLike | None,
    num_workers: int,
    download: bool,
    shuffle: bool,
    pin_memory: bool,
) -> Splits:
    dist.setup_torch()
    inner, outer = _roots(outdir, name.lower())
    try:
        data = datasets.load(name, inner if inner.is_dir() else outer, download=False)
    except UsageError as error:
        if download:
            raise UsageError(
                f"{error} It cannot be downloaded from here: get it from its publisher."
            ) from None
        raise
    share = _share()
    # ezpz's sampler shuffles even with shuffle=False. Scripts rely on that, since images are sorted by class.
    if dist.get_world_size() > 1 and not shuffle:
        shuffle = True
        if dist.get_rank() == 0:
            notice(f"As in ezpz, several ranks shuffle {name}'s training images despite shuffle=False.")
    return _splits(data.train, data.test, sizes, share, shuffle, pin_memory, num_workers=num_workers)


def _share(replicas: int | None = None, rank: int | None = None) -> tuple[int, int]:
    """How many shares there are, and which is this rank's. By default, one for each data-parallel rank."""
    layout = mesh.layout()
    replicas = layout.size("dp") if replicas is None else whole_number(replicas, "num_replicas")
    if rank is None:
        rank = layout.coordinate("dp", dist.get_rank()) if replicas > 1 else 0
    return replicas, whole_number(rank, "rank", 0, replicas - 1)


def _splits(
    train: Any,
    test: Any,
    batch_sizes: tuple[int, int],
    share: tuple[int, int],
    shuffle: bool,
    pin_memory: bool,
    **options: Any,
) -> Splits:
    # This uses DistributedSampler and not ShardedLoader, because ezpz's scripts call sampler.set_epoch.
    options["pin_memory"] = pin_memory and devices.uses_accelerator()
    replicas, rank = share
    # A single replica needs a sampler too if it spans several ranks, since their batches must be the same.
    needs_sampler = replicas > 1 or dist.get_world_size() > 1

    def make_split(data: Any, batch_size: int, shuffle: bool) -> dict[str, Any]:
        sampler: Any = DistributedSampler(data, replicas, rank, shuffle=shuffle) if needs_sampler else None
        loader = DataLoader(data, batch_size, shuffle=shuffle and sampler is None, sampler=sampler, **options)
        return {"data": data, "loader": loader, "sampler": sampler}

    train_batch_size, test_batch_size = batch_sizes
    return {
        "train": make_split(train, train_batch_size, shuffle),
        "test": make_split(test, test_batch_size, shuffle=False),
    }
