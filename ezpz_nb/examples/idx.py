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
_REMEDY = "Delete it, and copy or download it again."


def folders(dataset: str, root: Path) -> list[Path]:
    """Where to look, starting with torchvision's layout."""
    return [root / dataset / "raw", root / dataset, root / _OTHER_NAMES[dataset], root]


def locate(name: str, folder: Path) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))  # some archives unpack to the second
    candidates = [folder / f"{spelling}{suffix}" for spelling in spellings for suffix in ("", ".gz")]
    return next((file for file in candidates if file.is_file()), None)


def choose_folder(places: Sequence[Path]) -> Path:
    """Return the folder that has the most of the four files. Files from two folders are never mixed."""
    return max(places, key=lambda folder: sum(locate(name, folder) is not None for name in FILES))


def read_idx(file: Path, dimensions: int) -> numpy.ndarray:
    """Read an array of bytes. Whether the file is gzipped is told by its contents, not its name."""
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except EOFError:
        raise UsageError(f"{file} is cut off. {_REMEDY}") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{file} is damaged ({error}). {_REMEDY}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    magic = _UNSIGNED_BYTES + bytes([dimensions])
    start = 4 + 4 * dimensions  # the header is the magic number, and a 32-bit size for each dimension
    if not magic.startswith(data[:4]):
        raise UsageError(
            f"{file} is not an IDX file of {'images' if dimensions == 3 else 'labels'}. {_REMEDY}"
        )
    if len(data) < start:
        raise UsageError(f"{file} is cut off: it has only {len(data)} bytes. {_REMEDY}")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    found = len(data) - start
    expected = math.prod(shape)
    if found != expected:
        state = "cut off" if found < expected else "damaged"
        raise UsageError(f"{file} is {state}: it has {found} bytes of data, not {expected}. {_REMEDY}")
    if not expected:
        raise UsageError(f"{file} holds no samples. {_REMEDY}")
    return numpy.frombuffer(data, numpy.uint8, offset=start).reshape(shape).copy()


def read_split(images_file: Path, labels_file: Path) -> tuple[numpy.ndarray, numpy.ndarray]:
    images = read_idx(images_file, dimensions=3)
    labels = read_idx(labels_file, dimensions=1)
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
        url = f"{source}/{name}.gz"
        temporary = folder / f".{name}.{os.getpid()}.part"
        notice(f"downloading {url}")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=60) as response, temporary.open("wb") as file:
                shutil.copyfileobj(response, file)
            read_idx(temporary, 3 if "images" in name else 1)
            temporary.replace(folder / f"{name}.gz")
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = "what arrived is not a whole IDX file" if isinstance(error, UsageError) else error
            raise EzpzError(
                f"Could not download {url}: {cause}. Compute nodes often need https_proxy set; "
                f"or copy the file to {folder} yourself."
            ) from None
        finally:
            temporary.unlink(missing_ok=True)
