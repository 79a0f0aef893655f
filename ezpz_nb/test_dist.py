"""The smoke test: check every process group, train a small MLP, and check that the replicas agree."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ezpz_nb import dist, profile
from ezpz_nb.dist import mesh
from ezpz_nb.dist.options import normalize_dtype, normalize_trainer
from ezpz_nb.dist.seeds import read_seed
from ezpz_nb.examples import command
from ezpz_nb.examples.command import Result, at_least, positive
from ezpz_nb.examples.names import DATASETS, read_dataset_name
from ezpz_nb.protocol.errors import EzpzError, UsageError

__all__ = ["main", "run"]

_SYNTHETIC_INPUTS = 128
_SYNTHETIC_CLASSES = 10


def run(**flags: Any) -> Result:
    """Run on every rank, with the flags as keywords: `run(train_iters=50, backend="fsdp")`."""
    return _train(_parser().parse_keywords(flags))


def main(argv: Sequence[str] | None = None) -> int:
    return command.exit_status(_parser(), _train, argv)


def _parser() -> command.ExampleParser:
    parser = command.ExampleParser("ezpz-nb test", __doc__)
    parser.add_option(
        "--backend", normalize_trainer, "ddp", "single, ddp, fsdp, deepspeed or horovod", "NAME"
    )
    parser.add_option("--tp", at_least(1), None, "the tensor-parallel size")
    parser.add_option("--pp", at_least(1), None, "the pipeline-parallel size")
    parser.add_option("--cp", at_least(1), None, "the context-parallel size")
    parser.add_option("--dtype", normalize_dtype, "fp32", "fp32, or bf16 or fp16 for mixed precision", "TYPE")
    parser.add_option("--batch-size", at_least(1), 128, "samples a rank and step")
    parser.add_option(
        "--input-size", at_least(1), None, f"features (default: the data's, or {_SYNTHETIC_INPUTS})"
    )
    parser.add_option(
        "--output-size", at_least(2), None, f"classes (default: the data's, or {_SYNTHETIC_CLASSES})"
    )
    parser.add_option("--layer-sizes", _read_sizes, "512,256,128", "the hidden layers' widths", "N,N")
    parser.add_option("--train-iters", at_least(1), 200, "training steps")
    parser.add_option("--warmup", at_least(0), None, "first steps that are not logged (default: 5)")
    parser.add_option("--log-freq", at_least(1), 1, "log every Nth step, and the last")
    parser.add_option("--print-freq", at_least(1), 20, "print every Nth step, and the last")
    parser.add_option("--lr", positive, 1e-3, "Adam's learning rate", "X")
    parser.add_option("--seed", read_seed, 0, "for the weights and the data")
    parser.add_option(
        "--dataset", read_dataset_name, None, f"{', '.join(DATASETS)} (default: synthetic)", "NAME"
    )
    parser.add_option("--dataset-root", str, None, "the data set's folder (default: ./data)", "DIR")
    parser.add_argument("--download", action="store_true", help="fetch missing MNIST or FashionMNIST files")
    parser.add_option("--num-workers", at_least(0), 0, "data-loading processes a rank")
    parser.add_argument("--no-distributed-history", action="store_true", help="log rank 0's metrics only")
    parser.add_option("--outdir", str, "outputs", "where the run's folder goes", "DIR")
    profile.add_profiling_args(parser)
    return parser


def _read_sizes(text: str) -> list[int]:
    return [at_least(1)(word) for word in text.strip("[]() ").replace(",", " ").split()]


@contextmanager
def _timed(phases: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    phases[name] = time.perf_counter() - started


def _train(args: argparse.Namespace) -> Result:
    _check_flags(args)
    phases: dict[str, float] = {}
    with _timed(phases, "import torch"):
        import torch
    from ezpz_nb.backends import get_backend
    from ezpz_nb.examples import models
    from ezpz_nb.history import History

    with _timed(phases, "setup_torch"):
        dist.setup_torch(
            seed=args.seed,
            tensor_parallel_size=args.tp,
            pipeline_parallel_size=args.pp,
            context_parallel_size=args.cp,
        )
    if args.backend == "single" and dist.get_world_size() > 1:
        raise UsageError(f"--backend single is for one rank, and there are {dist.get_world_size()}: use ddp.")
    with _timed(phases, "check groups"):
        _check_groups()
    with _timed(phases, "backend"):
        backend = get_backend(args.backend, precision=args.dtype, batch_size_per_device=args.batch_size)
    with _timed(phases, "data"):
        data = _load_data(args)
        loader = backend.loader(data.train, seed=args.seed, num_workers=args.num_workers)
    with _timed(phases, "model"):
        model = models.mlp(math.prod(data.shape), args.layer_sizes, data.classes)
        size = sum(each.numel() for each in model.parameters())
        model, _ = backend.wrap(model, lambda parameters: torch.optim.Adam(parameters, lr=args.lr))
    _print_summary(backend, data, size, args)
    backend.print("Set-up: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in phases.items()))

    outdir = command.new_outdir(args.outdir, "test_dist")
    history = History(
        ["loss", "accuracy"],
        report_dir=outdir,
        distributed_history=False if args.no_distributed_history else None,
        config={**vars(args), "setup_seconds": phases},
        name="test_dist",
    )
    with profile.profiling_context_from_args(args, outdir) as profiler:
        for step, (inputs, labels) in zip(range(1, args.train_iters + 1), _endless(loader)):
            metrics = {"iter": step, **_train_step(backend, inputs, labels)}
            last = step == args.train_iters
            printed = last or step % args.print_freq == 0
            if step > args.warmup and (printed or step % args.log_freq == 0):
                line = history.update(metrics)
                if printed:
                    backend.print(line)
            profiler.step()
    loss = backend.mean(metrics["loss"]).item()
    history.finalize(outdir=outdir, run_name="test_dist", env_info=dist.get_dist_info())
    _check_replicas(backend, loss)
    backend.print(
        f"Passed: {backend.world_size} rank(s) agree after {args.train_iters} steps. Results: {outdir}"
    )
    return Result(outdir, history, model, metrics)


def _check_flags(args: argparse.Namespace) -> None:
    if args.warmup is None:
        args.warmup = min(5, args.train_iters - 1)
    if args.warmup >= args.train_iters:
        raise UsageError(
            f"--warmup {args.warmup} leaves none of the {args.train_iters} steps to log: lower it."
        )
    if args.dataset is None and (args.dataset_root or args.download):
        raise UsageError("--dataset-root and --download need a --dataset: name one.")


def _check_groups() -> None:
    layout = mesh.layout()
    rank = dist.get_rank()
    for dimension in mesh.DIMENSIONS:
        expected = layout.peers(dimension, rank)
        # Each member fills in only its own entry, so the sum lists the members.
        own = [rank if peer == rank else 0 for peer in expected]
        answered = dist.all_reduce(own, group=mesh.group(dimension))
        if answered != expected:
            raise EzpzError(f"Rank {rank}'s {dimension} group should be {expected}, but {answered} answered.")


def _load_data(args: argparse.Namespace) -> Any:
    from ezpz_nb.examples import datasets

    if args.dataset is None:
        inputs = args.input_size or _SYNTHETIC_INPUTS
        classes = args.output_size or _SYNTHETIC_CLASSES
        return datasets.synthetic(inputs, classes, args.seed)
    data = datasets.load(args.dataset, args.dataset_root, args.download)
    pairs = {
        "--input-size": (args.input_size, math.prod(data.shape)),
        "--output-size": (args.output_size, data.classes),
    }
    for flag, (given, needed) in pairs.items():
        if given not in (None, needed):
            raise UsageError(f"{flag} is {given}, but {data.name} needs {needed}: leave it out.")
    return data


def _print_summary(backend: Any, data: Any, size: int, args: argparse.Namespace) -> None:
    place = dist.get_placement()
    shape = dict(zip(mesh.DIMENSIONS, mesh.layout().shape))
    dimensions = " x ".join(f"{name} {count}" for name, count in shape.items())
    backend.print(
        f"World: {place.world_size} rank(s) on {place.num_nodes} node(s), {backend.device.type} with "
        f"{dist.get_torch_backend()}; {dimensions}"
    )
    backend.print(f"Data: {data}" + (" (no --dataset was given)" if args.dataset is None else ""))
    whole = ", whole on every rank of a tp, pp or cp group" if shape["dp"] < place.world_size else ""
    backend.print(f"Model: an MLP of {size:,} parameters{whole}; {backend.name}, computing in {args.dtype}")


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def _train_step(backend: Any, inputs: Any, labels: Any) -> dict[str, float]:
    from torch.nn.functional import cross_entropy

    inputs, labels = inputs.to(backend.device), labels.to(backend.device)
    started = time.perf_counter()
    scores = backend.model(inputs)
    loss = cross_entropy(scores, labels)
    dist.synchronize()
    forward_done = time.perf_counter()
    backend.backward(loss)
    backend.step()
    dist.synchronize()
    done = time.perf_counter()
    return {
        "loss": loss.item(),
        "accuracy": (scores.argmax(1) == labels).float().mean().item(),
        "sps": len(labels) * mesh.layout().size("dp") / (done - started),
        "dt": done - started,
        "dtf": forward_done - started,
        "dtb": done - forward_done,
    }


def _check_replicas(backend: Any, loss: float) -> None:
    if not math.isfinite(loss):
        raise EzpzError(f"Failed: the loss is {loss}. Lower --lr, or try --dtype fp32.")
    sums = [tensor.double().abs().sum().item() for tensor in backend.state_dict().values()]
    group = mesh.group(mesh.REPLICAS)
    if dist.all_reduce(sums, "min", group) != dist.all_reduce(sums, "max", group):
        raise EzpzError('Failed: the replicas ended with different weights. Run "ezpz-nb doctor".')


if __name__ == "__main__":
    sys.exit(main())
