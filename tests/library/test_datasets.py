"""The examples' data, as users have it."""

import gzip
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb.examples import datasets, idx, models
from ezpz_nb.examples.names import read_dataset_name
from tests.library.ranks import refusal

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
IMAGES = numpy.arange(6 * 4 * 5, dtype="uint8").reshape(6, 4, 5)
LABELS = numpy.array([0, 1, 2, 0, 1, 2], dtype="uint8")


def encode(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


def write_set(folder, arrays=(IMAGES, LABELS, IMAGES[:3], LABELS[:3]), name="{}.gz", pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, array in zip(idx.FILES, arrays):
        file = name(stem) if callable(name) else name.format(stem)
        (folder / file).write_bytes(pack(encode(array)))


@pytest.mark.parametrize(
    ("folder", "name", "pack"),
    [
        ("", "{}", bytes),
        ("MNIST/raw", "{}.gz", gzip.compress),
        ("mnist", "{}.gz", bytes),  # a browser unpacked it without renaming it
        ("MNIST", lambda stem: stem.replace("-idx", ".idx"), gzip.compress),
    ],
)
def test_idx_files_plain_or_gzipped(tmp_path, folder, name, pack):
    write_set(tmp_path / folder, name=name, pack=pack)
    data = datasets.read("MNIST", tmp_path)
    assert (len(data.train), len(data.test), data.shape, data.classes) == (6, 3, (1, 4, 5), 3)
    image, label = data.train[4]
    assert label == 1
    assert image[0].numpy() == pytest.approx((IMAGES[4] - IMAGES.mean()) / IMAGES.std(), abs=1e-5)


@given(st.sampled_from([bytes, gzip.compress]), st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_named(tmp_path_factory, pack, share):
    file, whole = tmp_path_factory.getbasetemp() / "cut-idx", pack(encode(IMAGES))
    file.write_bytes(whole[: int(len(whole) * share)])
    assert f"{file} is cut off" in refusal(idx.read_idx, file, 3)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"<html>403 Forbidden</html>", "is not an IDX file of labels"),
        (encode(IMAGES), "is not an IDX file of labels"),
        (encode(LABELS[:5]), "has 6 images, but"),
        (encode(LABELS) + b"\n", "is damaged"),
        (gzip.compress(encode(LABELS))[:-8] + bytes(8), "is damaged"),
    ],
    ids=["a web page", "images for labels", "too few labels", "a byte too many", "a wrong checksum"],
)
def test_wrong_files_are_named(tmp_path, contents, words):
    write_set(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(contents)
    message = refusal(datasets.read, "MNIST", tmp_path)
    assert words in message
    assert str(tmp_path / "train-labels-idx1-ubyte.gz") in message


def test_missing_data_names_the_path_and_stays_offline(tmp_path):
    with mock.patch("urllib.request.urlopen", side_effect=AssertionError):
        message = refusal(datasets.read, "FashionMNIST", tmp_path)
    assert f"expected {tmp_path}/FashionMNIST/raw/train-images-idx3-ubyte" in message
    write_set(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    assert f"expected {tmp_path}/t10k-labels-idx1-ubyte" in refusal(datasets.read, "MNIST", tmp_path)
    assert f"expected {tmp_path}/train," in refusal(datasets.read, "ImageNet", tmp_path)
    assert "cannot fetch OpenImages" in refusal(datasets.read, "OpenImages", tmp_path, download=True)
    assert read_dataset_name("fashion-mnist") == "FashionMNIST"


@needs_fashion
def test_debians_fashion_mnist_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = datasets.read("FashionMNIST")
    assert (len(data.train), len(data.test), data.shape, data.classes) == (60000, 10000, (1, 28, 28), 10)
    assert [data.train[index][1] for index in range(5)] == [9, 0, 0, 3, 0]


@pytest.fixture
def mirror(tmp_path):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    write_set(tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def _download(url, root, expect_failure=False):
    with mock.patch.dict("os.environ", EZPZ_NB_DATA_MIRROR=url, no_proxy="127.0.0.1"):
        if expect_failure:
            return refusal(datasets.load, "MNIST", root, True)
        return len(datasets.load("MNIST", root, True).train)


def test_one_rank_downloads_once_and_leaves_no_partial_file(two, mirror, tmp_path):
    url, requests = mirror
    last = tmp_path / "served" / f"{idx.FILES[-1]}.gz"
    whole = last.read_bytes()
    last.write_bytes(whole[:-5])
    assert "is not a whole IDX file" in two.same(_download, url, tmp_path / "data", expect_failure=True)
    assert len(list((tmp_path / "data/MNIST/raw").iterdir())) == 3
    last.write_bytes(whole)
    for _ in range(2):
        assert two.same(_download, url, tmp_path / "data") == 6
    assert requests == [f"/{name}.gz" for name in (*idx.FILES, idx.FILES[-1])]


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 224, 224), (1, 4, 5)])
def test_the_cnn_takes_its_channels_from_the_data(shape):
    assert models.cnn(shape, 7, 2, 3, 4)(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.fixture
def pictures(tmp_path):
    pytest.importorskip("torchvision")
    from PIL import Image

    for split, names in (("train", ["ant", "bee", "cat"]), ("validation", ["cat"])):
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("RGB", (40, 30), (ord(name[0]), 0, 0)).save(tmp_path / split / name / "a.JPEG")
            Image.new("L", (30, 40)).save(tmp_path / split / name / "grey.png")
            (tmp_path / split / name / "._a.JPEG").write_text("a Mac's resource fork")
    (tmp_path / "train" / ".ipynb_checkpoints").mkdir()
    return tmp_path


@pytest.mark.vision
def test_image_folders(pictures):
    data = datasets.read("OpenImages", pictures)
    assert (len(data.train), data.classes, data.shape) == (6, 3, (3, 224, 224))
    assert [(tuple(image.shape), label) for image, label in (data.test[0], data.test[1])] == [
        (data.shape, 2)
    ] * 2
    file = pictures / "train" / "ant" / "a.JPEG"
    file.write_bytes(file.read_bytes()[:200])
    assert f"{file} is cut off" in refusal(data.train.__getitem__, 0)
    (pictures / "val").mkdir()
    assert "sort its images into one folder a class" in refusal(datasets.read, "ImageNet", pictures)


def _train_on_pictures(root):
    from ezpz_nb.examples import fsdp

    result = fsdp.run(dataset="ImageNet1k", data_prefix=root, model="debug", epochs=1, outdir=root)
    return result.model[0][0].in_channels, result.metrics["test_acc"] * 2


@pytest.mark.vision
def test_the_fsdp_example_on_image_folders(pictures, two):
    channels, right = two.same(_train_on_pictures, pictures)
    assert channels == 3
    assert right in (0, 1, 2)
