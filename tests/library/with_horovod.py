"""What the ranks of the Horovod environment run. It has no pytest."""

import contextlib
import io
import sys

import torch

import ezpz_nb as ezpz
from tests.library import training
from tests.library.ranks import refusal


def versions():
    return sys.version_info[:2], ezpz.setup_torch("HVD"), sys.modules["horovod.torch"].size()


def train_as_in_a_notebook(function, *args, **options):
    state = ezpz.dist.world._state
    state.held = True
    try:
        return function("horovod", *args, **options)
    finally:
        state.held = False


def with_a_used_optimizer():
    """Rank 0 has trained alone, and rank 1 has nothing."""
    alone = training.start("single", optimizer="adamw", seed=ezpz.get_rank())
    if ezpz.get_rank() == 0:
        training.loop(alone, range(2))
    with ezpz.get_backend("horovod") as backend:
        backend.wrap(alone.model, alone.optimizer)
        return training.loop(backend, range(2, 4))["weights"]


def wrapped_twice():
    model, make = training.build(), training.OPTIMIZERS["sgd"]
    _, wrapped_optimizer = ezpz.get_backend("horovod").wrap(model, make)  # stays alive, as in a notebook
    with ezpz.get_backend("horovod") as backend:
        message = refusal(backend.wrap, model, wrapped_optimizer)
        backend.wrap(model, make)
        return training.loop(backend, range(3))["weights"], message


def batch_norms():
    import horovod.torch as hvd

    from ezpz_nb.backends.horovod import convert_batch_norms

    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.BatchNorm1d(5)))
    old = model.eval()[0][0]
    norm = convert_batch_norms(model, hvd.SyncBatchNorm)[0][0]
    same_tensors = norm.weight is old.weight and norm.running_var is old.running_var and not norm.training
    return (
        isinstance(norm, hvd.SyncBatchNorm),
        same_tensors,
        refusal(ezpz.get_backend, "hvd", sync_batch_norm=True),
    )


def too_new():
    return [
        refusal(ezpz.get_backend, "fsdp"),
        refusal(ezpz.get_device_mesh),
        refusal(ezpz.get_backend, "hvd", precision="fp16"),
    ]


def tensor_parallel_group():
    ezpz.setup_torch(tensor_parallel_size=2)
    return ezpz.all_reduce(1, group=ezpz.tp.get_tensor_parallel_group()), refusal(ezpz.get_backend, "hvd")


def smoke_test(outdir):
    from ezpz_nb import test_dist

    with contextlib.redirect_stdout(io.StringIO()) as output:
        result = test_dist.run(backend="hvd", train_iters=40, outdir=outdir)
    return result.metrics["accuracy"], output.getvalue()
