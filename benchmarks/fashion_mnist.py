"""Does the FSDP example reach 85% on Fashion-MNIST's 10,000 test images, on two ranks?

    python benchmarks/fashion_mnist.py [--epochs N] [flags of the example]

It reads Debian's dataset-fashion-mnist, or the folder that --data-prefix names.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = 0.85


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", default="3")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as outdir:
        launch = [sys.executable, "-m", "ezpz_nb", "launch", "-n", "2", "-m", "ezpz_nb.examples.fsdp"]
        example = ["--dataset", "FashionMNIST", "--epochs", args.epochs, "--outdir", outdir, *flags]
        status = subprocess.run([*launch, *example], stdout=subprocess.DEVNULL).returncode
        if status:
            return status
        with next(Path(outdir).rglob("metrics.csv")).open() as file:
            epochs = list(csv.DictReader(file))
    print("epoch  train loss  test accuracy  seconds")
    for row in epochs:
        epoch, loss, accuracy, seconds = (
            float(row[name]) for name in ("epoch", "train_loss", "test_acc", "dt")
        )
        print(f"{epoch:5.0f}  {loss:10.4f}  {accuracy:13.2%}  {seconds:7.1f}")
    print(f"The target of {TARGET:.0%} is {'met' if accuracy >= TARGET else 'MISSED'}.")
    return int(accuracy < TARGET)


if __name__ == "__main__":
    sys.exit(main())
