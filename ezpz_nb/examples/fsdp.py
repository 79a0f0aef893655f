"""Train a small CNN with FSDP, and test it after each epoch."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

from ezpz_nb import dist, profile, tp
from ezpz_nb.dist.options import normalize_dtype
from ezpz_nb.dist.seeds import read_seed
from ezpz_nb.examples import command
from ezpz_nb.examples.command import Result, at_least, positive
from ezpz_nb.examples.names import DATASETS, read_dataset_name
from ezpz_nb.protocol.errors import UsageError

__all__ = ["main", "run"]

# conv1 channels, conv2 channels and the hidden linear layer's width.
PRESETS = {"debug": (8, 16, 64), "small": (16, 32, 128), "medium": (32, 64, 128), "large": (64, 128, 512)}
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def run(**flags: Any) -> Result:
    """Run on every rank, with the flags as keywords: `run(dataset="digits", epochs=3)`."""
    return _train(_parser().parse_keywords(flags))


def main(argv: Sequence[str] | None = None) -> int:
    return command.exit_status(_parser(), _train, argv)


def _parser() -> command.ExampleParser:
    parser = command.ExampleParser("python -m ezpz_nb.examples.fsdp", __doc__)
    parser.add_option("--dataset", read_dataset_name, "MNIST", ", ".join(DATASETS), "NAME")
    parser.add_option("--data-prefix", str, None, "the data set's folder (default: ./data)", "DIR")
    parser.add_argument("--download", action="store_true", help="fetch missing MNIST or FashionMNIST files")
    parser.add_argument("--model", choices=PRESETS, default="medium", help="a size (default: medium)")
    parser.add_option("--conv1-channels", at_least(1), None, "overrides the preset")
    parser.add_option("--conv2-channels", at_least(1), None, "overrides the preset")
    parser.add_option("--fc-dim", at_least(1), None, "overrides the preset")
    parser.add_option("--dtype", normalize_dtype, "fp32", "fp32, or bf16 or fp16 for mixed precision", "TYPE")
    parser.add_option("--batch-size", at_least(1), 64, "samples a rank and step")
    parser.add_option("--test-batch-size", at_least(1), 256, "the same, when testing")
    parser.add_option("--epochs", at_least(1), 10, "passes over the training data")
    parser.add_option("--lr", positive, 1e-3, "AdamW's learning rate", "X")
    parser.add_option("--gamma", positive, 0.7, "multiplies the learning rate after each epoch", "X")
    parser.add_option("--seed", read_seed, 0, "for the weights, dropout and the order of the data")
    parser.add_option("--num-workers", at_least(0), 0, "data-loading processes a rank")
    parser.add_argument("--save-model", action="store_true", help="write the weights to model.pt")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--compile-mode", choices=_COMPILE_MODES, help="torch.compile's mode")
    parser.add_option("--outdir", str, "outputs", "where the run's folder goes", "DIR")
    profile.add_profiling_args(parser)
    return parser


def _train(args: argparse.Namespace) -> Result:
    if args.compile_mode and not args.compile:
        raise UsageError("--compile-mode has no effect without --compile: add it.")
    import torch

    from ezpz_nb.backends import get_backend
    from ezpz_nb.examples import datasets, models
    from ezpz_nb.history import History

    dist.setup_torch(seed=args.seed)
    backend = get_backend("fsdp", precision=args.dtype, batch_size_per_device=args.batch_size)
    data = datasets.load(args.dataset, args.data_prefix, args.download)
    loading = {"num_workers": args.num_workers, "pin_memory": backend.device.type not in ("cpu", "mps")}
    train_loader = backend.loader(data.train, seed=args.seed, **loading)
    test_loader = backend.loader(
        data.test, batch_size=args.test_batch_size, shuffle=False, even=False, **loading
    )

    conv1, conv2, hidden = PRESETS[args.model]
    model = models.cnn(
        data.shape,
        data.classes,
        args.conv1_channels or conv1,
        args.conv2_channels or conv2,
        args.fc_dim or hidden,
    )
    sample_flops = profile.estimate_model_flops(model, (1, *data.shape))
    backend.print(f"Data: {data}")
    backend.print(
        f"Model: a CNN of {sum(each.numel() for each in model.parameters()):,} parameters, sharded over "
        f"{backend.world_size} rank(s) on {backend.device.type}, computing in {args.dtype}"
    )
    model, optimizer = backend.wrap(model, lambda parameters: torch.optim.AdamW(parameters, lr=args.lr))
    if args.compile:
        backend.print("torch.compile builds its kernels during the first epoch, which can take minutes.")
        model.compile(mode=args.compile_mode)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=args.gamma)

    outdir = command.new_outdir(args.outdir, "fsdp")
    history = History(
        ["train_loss", "test_loss", "test_acc"], report_dir=outdir, config=vars(args), name="fsdp"
    )
    with profile.profiling_context_from_args(args, outdir) as profiler:
        for epoch in range(1, args.epochs + 1):
            started = time.perf_counter()
            loss, samples = _train_epoch(backend, train_loader, profiler)
            seconds = time.perf_counter() - started
            schedule.step()
            metrics = {
                "epoch": epoch,
                "dt": seconds,
                "dt_per_step": seconds / len(train_loader),
                "train_loss": loss,
            }
            metrics.update(_test(backend, test_loader))
            metrics["tflops"] = profile.compute_tflops(sample_flops * samples, seconds)
            mfu = profile.compute_mfu(sample_flops * samples, seconds)
            if mfu is not None:  # a CPU has no known peak
                metrics["mfu"] = mfu
            metrics.update(profile.get_memory_metrics())
            backend.print(history.update(metrics, step=epoch))
    if args.save_model:
        _save(backend.state_dict(), outdir / "model.pt")
    history.finalize(outdir=outdir, run_name="fsdp", env_info=dist.get_dist_info())
    backend.print(f"Test accuracy after {args.epochs} epoch(s): {metrics['test_acc']:.2%}. Results: {outdir}")
    return Result(outdir, history, model, metrics)


def _train_epoch(backend: Any, loader: Any, profiler: Any) -> tuple[float, int]:
    """Return the mean loss over all ranks, and the samples that this rank saw."""
    from torch.nn.functional import cross_entropy

    backend.model.train()
    total: Any = 0.0
    samples = 0
    for images, labels in loader:
        images = images.to(backend.device, non_blocking=True)
        labels = labels.to(backend.device, non_blocking=True)
        loss = cross_entropy(backend.model(images), labels)
        backend.backward(loss)
        backend.step()
        total = total + loss.detach() * len(labels)
        samples += len(labels)
        profiler.step()
    return backend.mean(total / samples).item(), samples


def _test(backend: Any, loader: Any) -> dict[str, float]:
    """Count every test sample exactly once, whatever the number of ranks."""
    import torch
    from torch.nn.functional import cross_entropy

    backend.model.eval()
    totals = torch.zeros(3, device=backend.device)
    with torch.no_grad():
        for images, labels in loader:
            images, labels = images.to(backend.device), labels.to(backend.device)
            scores = backend.model(images)
            loss = cross_entropy(scores, labels, reduction="sum")
            correct = (scores.argmax(1) == labels).sum()
            totals += torch.stack([loss, correct, torch.full_like(loss, len(labels))])
    loss, correct, samples = dist.all_reduce(totals, group=tp.get_data_parallel_group()).tolist()
    return {"test_loss": loss / samples, "test_acc": correct / samples}


def _save(weights: dict[str, Any], file: Any) -> None:
    import torch

    def write() -> None:
        temporary = file.with_suffix(".part")
        torch.save(weights, temporary)
        temporary.replace(file)

    command.on_every_rank(write, f"write {file}", first_only=True)


if __name__ == "__main__":
    sys.exit(main())
