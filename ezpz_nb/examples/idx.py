"""MNIST's IDX files: finding, reading and fetching them."""

from __future__ import annotations

import gzip
import http.client
import math
import os
import shutil
import struct
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy

from ezpz_nb.dist.logs import notice
from ezpz_nb.protocol.errors import EzpzError, UsageError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_SOURCES = {
    "MNIST": "https://ossci-datasets.s3.amazonaws.com/mnist",
    "FashionMNIST": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
}
_OTHER_NAMES = {"MNIST": "mnist", "FashionMNIST": "fashion-mnist"}
_UNSIGNED_BYTES = b"\0\0\x08"
_AGAIN = "Delete it, and copy or download it again."


def folders(dataset: str, root: Path) -> list[Path]:
    """Where to look, starting with torchvision's layout."""
    return [root / dataset / "raw", root / dataset, root / _OTHER_NAMES[dataset], root]


def locate(name: str, folder: Path) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))  # some archives unpack to the second
    candidates = [folder / f"{spelling}{suffix}" for spelling in spellings for suffix in ("", ".gz")]
    return next((file for file in candidates if file.is_file()), None)


def choose_folder(places: Sequence[Path]) -> Path:
    """The place with the most of the four files. They never come from two places, which may differ."""
    return max(places, key=lambda folder: sum(locate(name, folder) is not None for name in FILES))


def read_idx(file: Path, dimensions: int) -> numpy.ndarray:
    """Read an array of bytes. Whether the file is gzipped is told by its contents, not its name."""
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except EOFError:
        raise UsageError(f"{file} is cut off. {_AGAIN}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{file} is damaged ({error}). {_AGAIN}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    start, magic = 4 + 4 * dimensions, _UNSIGNED_BYTES + bytes([dimensions])
    if not magic.startswith(data[:4]):
        raise UsageError(
            f"{file} is not an IDX file of {'images' if dimensions == 3 else 'labels'}. {_AGAIN}"
        )
    if len(data) < start:
        raise UsageError(f"{file} is cut off: it has only {len(data)} bytes. {_AGAIN}")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    found, promised = len(data) - start, math.prod(shape)
    if found != promised:
        state = "cut off" if found < promised else "damaged"
        raise UsageError(f"{file} is {state}: it has {found} bytes of data, not {promised}. {_AGAIN}")
    if not promised:
        raise UsageError(f"{file} holds no samples. {_AGAIN}")
    return numpy.frombuffer(data, numpy.uint8, offset=start).reshape(shape).copy()


def read_split(images_file: Path, labels_file: Path) -> tuple[numpy.ndarray, numpy.ndarray]:
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1)
    if len(images) != len(labels):
        raise UsageError(
            f"{images_file} has {len(images)} images, but {labels_file} has {len(labels)} labels: "
            "take both from one data set."
        )
    return images, labels


def download(dataset: str, folder: Path) -> None:
    """Fetch the files that `folder` lacks. EZPZ_NB_DATA_MIRROR names another server's folder."""
    source = (os.environ.get("EZPZ_NB_DATA_MIRROR") or _SOURCES[dataset]).rstrip("/")
    for name in FILES:
        if locate(name, folder):
            continue
        url, draft = f"{source}/{name}.gz", folder / f".{name}.{os.getpid()}.part"
        notice(f"downloading {url}")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=60) as response, draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            read_idx(draft, 3 if "images" in name else 1)
            draft.replace(folder / f"{name}.gz")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = "what arrived is not a whole IDX file" if isinstance(error, UsageError) else error
            raise EzpzError(
                f"Could not download {url}: {cause}. Compute nodes often need https_proxy set; "
                f"or copy the file to {folder} yourself."
            ) from None
        finally:
            draft.unlink(missing_ok=True)
