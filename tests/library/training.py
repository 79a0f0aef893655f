"""One training loop, and the plain PyTorch that it must equal. The Horovod environment imports this too."""

import contextlib
import io
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import ezpz_nb as ezpz

BATCH = 12
OPTIMIZERS = {
    # Unlike Adam, SGD shows a wrong scale in the gradients.
    "sgd": partial(torch.optim.SGD, lr=0.2, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1),
}


class Net(nn.Module):
    """Sizes that no number of ranks divides, and blocks for FSDP and activation checkpointing to find."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(size, 7), nn.Tanh()) for size in (5, 7)])
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def build(seed=0):
    torch.manual_seed(seed)
    return Net()


def batch(index, rank=0, size=1):
    generator = torch.Generator().manual_seed(index)
    x, y = torch.randn(BATCH, 5, generator=generator), torch.randint(3, (BATCH,), generator=generator)
    return x[rank::size], y[rank::size]


def flat(weights):
    return torch.cat([tensor.flatten().float() for tensor in weights.values()]).tolist()


def reference(
    batches, optimizer="sgd", gradient_accumulation_steps=1, clip_norm=None, clip_value=None, scale=1
):
    """Losses, final weights and gradient norms, with no ezpz_nb."""
    model, losses, norms = build(), [], []
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    for count, index in enumerate(batches, 1):
        x, y = batch(index)
        loss = functional.cross_entropy(model(x), y)
        (loss * scale / gradient_accumulation_steps).backward()
        losses.append(loss.item())
        if count % gradient_accumulation_steps == 0:
            if clip_norm:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item())
            if clip_value:
                nn.utils.clip_grad_value_(model.parameters(), clip_value)
            optimizer.step()
            optimizer.zero_grad()
    return {"losses": losses, "weights": flat(model.state_dict()), "norms": norms}


def start(name, optimizer="sgd", as_instance=False, seed=None, **options):
    """A backend with a model. Each rank builds different weights, so `wrap` must broadcast them."""
    backend = ezpz.get_backend(name, **options)
    model, make = build(backend.rank if seed is None else seed), OPTIMIZERS[optimizer]
    backend.wrap(model, make(model.parameters()) if as_instance else make)
    return backend


def loss_of(backend, index):
    x, y = batch(index, backend.rank, backend.world_size)
    return functional.cross_entropy(backend.model(x.to(backend.device)), y.to(backend.device))


def loop(backend, batches):
    losses, norms = [], []
    for index in batches:
        loss = loss_of(backend, index)
        backend.backward(loss)
        if backend.step() and backend.grad_norm is not None:
            norms.append(backend.grad_norm.item())
        losses.append(backend.mean(loss).item())
    return {"losses": losses, "weights": flat(backend.state_dict()), "norms": norms}


def train(name, batches, **options):
    with start(name, **options) as backend:
        return loop(backend, batches)


def train_with_no_sync(name, pairs, **options):
    with start(name, **options) as backend:
        for index in range(0, 2 * pairs, 2):
            with backend.no_sync():
                backend.backward(loss_of(backend, index) / 2)
            backend.backward(loss_of(backend, index + 1) / 2)
            backend.step()
        return flat(backend.state_dict())


def train_and_save(name, batches, path, **options):
    with start(name, optimizer="adamw", **options) as backend:
        loop(backend, batches)
        backend.save(path, {"epoch": 3})


def load_and_train(name, batches, path, **options):
    with start(name, optimizer="adamw", seed=99, **options) as backend:
        backend.optimizer.param_groups[0]["lr"] = 5.0
        return {"extra": backend.load(path), "steps": backend.steps, **loop(backend, batches)}


def train_with_schedule(name, batches, **options):
    with start(name, **options) as backend:
        schedule = torch.optim.lr_scheduler.LambdaLR(backend.optimizer, lambda step: float(step < 2))
        for index in batches:
            loop(backend, [index])
            schedule.step()
        return flat(backend.state_dict())


class Fault(Exception):
    pass


def _fail(*_):
    raise Fault


def train_through_fault(name, where, **options):
    """Update with batches 0 and 1, fail on batch 51, and go on with batches 2 to 5."""
    with start(name, gradient_accumulation_steps=2, **options) as backend:
        loop(backend, [0, 1])
        backend.backward(loss_of(backend, 50))
        backend.step()
        first, second = next(m for m in backend.model.modules() if isinstance(m, nn.ModuleList))
        if where == "forward":
            hook = second.register_forward_pre_hook(_fail)
        else:
            fail_in_backward = where == "backward"
            hook = first.register_forward_hook(lambda *call: _trap(call[-1]) if fail_in_backward else None)
        try:
            loss = loss_of(backend, 51)
            if where != "before backward":
                backend.backward(loss)
            raise Fault
        except Fault:
            hook.remove()
            ezpz.dist.world.note_fault()
        return loop(backend, range(2, 6))


def train_after_one_rank_missed_an_update(name, **options):
    """As when Stop reaches rank 0 just before its optimizer's step, and rank 1 just after."""
    with start(name, optimizer="adamw", **options) as backend:
        loop(backend, range(2))
        hook = backend.optimizer.register_step_pre_hook(_fail if backend.rank == 0 else lambda *_: None)
        backend.backward(loss_of(backend, 2))
        with contextlib.suppress(Fault):
            backend.step()
        hook.remove()
        ezpz.dist.world.note_fault()
        with contextlib.redirect_stderr(io.StringIO()) as said:
            backend.state_dict()
        return {"said": said.getvalue(), **loop(backend, range(3, 5)), "steps": backend.steps}


def _trap(output):
    output.register_hook(_fail)
