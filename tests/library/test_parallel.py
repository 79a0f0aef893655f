"""A 2 x 2 mesh on four ranks: its groups, and models split over them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

import ezpz_nb as ezpz
from tests.library import training
from tests.library.ranks import refusal
from tests.library.training import OPTIMIZERS, batch, flat

pytestmark = pytest.mark.accelerator
KINDS = {"tp": "tensor", "pp": "pipeline", "cp": "context", "dp": "data"}
NEIGHBOURS = [[0, 1], [0, 1], [2, 3], [2, 3]]
ACROSS = [[0, 2], [1, 3], [0, 2], [1, 3]]


def _members(sizes):
    ezpz.tp.initialize_tensor_parallel(
        **{f"{KINDS[name]}_parallel_size": size for name, size in sizes.items()}
    )
    found = {}
    for name, kind in KINDS.items():
        group, rank, ranks, size = (
            getattr(ezpz.tp, f"get_{kind}_parallel_{what}")()
            for what in ("group", "rank", "ranks", "world_size")
        )
        answered = [None] * size
        dist.all_gather_object(answered, ezpz.get_rank(), group)
        part = ezpz.get_device_mesh()[name]
        assert answered == ranks == part.mesh.tolist()
        assert part.get_group() is group
        assert rank == dist.get_rank(group) == part.get_local_rank()
        found[name] = ranks
    return found


@pytest.mark.parametrize(
    ("outer", "inner"), [("dp", "tp"), ("dp", "pp"), ("dp", "cp"), ("pp", "tp"), ("pp", "cp"), ("cp", "tp")]
)
def test_every_group_has_the_right_members(four, outer, inner):
    sizes = {name: 2 for name in (outer, inner) if name != "dp"}
    for rank, found in enumerate(four.run(_members, sizes)):
        assert found == {**dict.fromkeys(KINDS, [rank]), outer: ACROSS[rank], inner: NEIGHBOURS[rank]}


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def alone(batches, clip_norm=None):
    model, losses = mlp(), []
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    for x, y in map(batch, batches):
        loss = cross_entropy(model(x), y)
        loss.backward()
        if clip_norm:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def _split(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(
        model, ezpz.get_device_mesh()["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )


def _tensor_parallel(name, tp, batches, load=None, save=None, cp=1):
    ezpz.setup_torch(tensor_parallel_size=tp, context_parallel_size=cp)
    backend = ezpz.get_backend(name, clip_norm=0.1)
    model = mlp(99 if load else 0)
    model, _ = backend.wrap(_split(model) if tp > 1 else model, OPTIMIZERS["sgd"])
    if load:
        backend.load(load)
    losses = []
    for index in batches:
        x, y = batch(index, ezpz.get_rank() // tp, backend.world_size // tp)
        loss = cross_entropy(model(x.to(backend.device)), y.to(backend.device))
        backend.backward(loss)
        backend.step()
        losses.append(backend.mean(loss).item())
    if save:
        backend.save(save)
    return losses, flat(backend.state_dict())


@pytest.mark.parametrize(
    ("name", "tp", "cp"), [("fsdp", 2, 1), ("ddp", 4, 1), ("fsdp", 2, 2), ("ddp", 1, 2), ("fsdp", 1, 2)]
)
def test_a_tensor_or_context_parallel_model_equals_one_process(four, name, tp, cp):
    losses, weights = alone(range(4), clip_norm=0.1)
    for result in four.run(_tensor_parallel, name, tp, range(4), cp=cp):
        assert result[0] == pytest.approx(losses, abs=1e-5)
        assert result[1] == pytest.approx(flat(weights), abs=1e-5)


def test_a_tensor_parallel_checkpoint_resumes_under_ddp(four, tmp_path):
    four.run(_tensor_parallel, "fsdp", 2, range(2), save=tmp_path)
    _, weights = four.same(_tensor_parallel, "ddp", 1, range(2, 4), load=tmp_path)
    assert weights == pytest.approx(flat(alone(range(4), clip_norm=0.1)[1]), abs=1e-5)


def _pipeline(schedule_name, steps):
    from torch.distributed import pipelining

    ezpz.setup_torch(pipeline_parallel_size=2)
    index, device = ezpz.tp.get_pipeline_parallel_rank(), ezpz.get_torch_device(as_torch_device=True)
    part = ezpz.wrap_model(mlp()[2:] if index else mlp()[:2], use_fsdp=True)
    stage = pipelining.PipelineStage(part, index, 2, device, group=ezpz.tp.get_pipeline_parallel_group())
    schedule = getattr(pipelining, schedule_name)(stage, n_microbatches=2, loss_fn=cross_entropy)
    optimizer, losses = OPTIMIZERS["sgd"](part.parameters()), []
    for step in range(steps):
        x, y = (each.to(device).contiguous() for each in batch(step, ezpz.tp.get_data_parallel_rank(), 2))
        if index:
            parts = []
            schedule.step(target=y, losses=parts)
            losses.append(ezpz.all_reduce(sum(parts).item() / 2, "mean", ezpz.tp.get_data_parallel_group()))
        else:
            schedule.step(x)
        optimizer.step()
        optimizer.zero_grad()
    return losses, flat({name: value.full_tensor() for name, value in part.state_dict().items()})


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_equals_one_process(four, schedule):
    losses, weights = alone(range(3))
    first, last, *_ = four.run(_pipeline, schedule, 3)
    assert last[0] == pytest.approx(losses, abs=1e-5)
    assert first[1] + last[1] == pytest.approx(flat(weights), abs=1e-5)


def _stages_with_the_same_names(path, dimension):
    ezpz.setup_torch(**{f"{dimension}_parallel_size": 2})
    backend = ezpz.get_backend("ddp")
    backend.wrap(mlp(ezpz.get_rank() % 2), OPTIMIZERS["sgd"])
    backend.save(path)
    backend.wrap(mlp(99), OPTIMIZERS["sgd"])
    backend.load(path)
    weights = flat(backend.state_dict())
    ezpz.setup_torch(tensor_parallel_size=1)
    other = ezpz.get_backend("ddp")
    other.wrap(mlp(), OPTIMIZERS["sgd"])
    return weights, refusal(other.load, path)


@pytest.mark.parametrize("dimension", ["pipeline", "tensor"])
def test_parts_split_by_hand_are_saved_apart(four, tmp_path, dimension):
    for rank, (weights, message) in enumerate(four.run(_stages_with_the_same_names, tmp_path, dimension)):
        assert weights == flat(mlp(rank % 2).state_dict())
        assert "other pipeline or tensor-parallel sizes" in message


def _hybrid():
    with training.start("fsdp", hybrid_shard=2, clip_norm=0.1) as backend:
        mesh = next(backend.model.parameters()).device_mesh.mesh.tolist()
        return mesh, training.loop(backend, range(3)), refusal(ezpz.get_backend, "fsdp", hybrid_shard=3)


def test_hybrid_sharding(four):
    mesh, result, message = four.same(_hybrid)
    assert mesh == [[0, 1], [2, 3]]
    assert result["weights"] == pytest.approx(
        training.reference(range(3), clip_norm=0.1)["weights"], abs=1e-5
    )
    assert "over 3 ranks, which does not divide the 4" in message


def _replicating_a_split_model():
    ezpz.setup_torch(tensor_parallel_size=2)
    message = refusal(ezpz.wrap_model, _split(mlp()), use_fsdp=False)
    return message, next(ezpz.wrap_model(_split(mlp())).parameters()).device_mesh.mesh_dim_names


def test_wrap_model_shards_a_tensor_parallel_model(four):
    message, dimensions = four.same(_replicating_a_split_model)
    assert "use FSDP" in message
    assert dimensions == ("dp", "tp")
