"""The calls that start and end a distributed script."""

from __future__ import annotations

import importlib
from typing import Any

from ezpz_nb.dist import collectives, devices, frameworks, info, mesh, options, placement, seeds, world
from ezpz_nb.dist.logs import get_logger
from ezpz_nb.protocol.errors import StartError, UsageError


def setup_torch(
    backend: str | None = None,
    port: int | str | None = None,
    seed: int | None = None,
    timeout: float | str | None = None,
    verbose: bool = False,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    context_parallel_size: int | None = None,
    tensor_parallel_backend: str | None = None,
    pipeline_parallel_backend: str | None = None,
    context_parallel_backend: str | None = None,
    data_parallel_backend: str | None = None,
) -> int:
    """Join the world, take a device and make the parallel groups. Returns the rank.

    `backend` is DDP, deepspeed or horovod. A group that exists is adopted, with its port and time-out.
    A size that is left out is 1. A call with no size and no group backend reuses the groups that exist.
    `seed` gives each data-parallel rank a random stream of its own.
    """
    framework = options.normalize_backend(backend)
    chosen_port = options.read_port(port)
    seconds = options.read_timeout(timeout)
    seed = None if seed is None else seeds.read_seed(seed)
    sizes = (tensor_parallel_size, pipeline_parallel_size, context_parallel_size)
    tp, pp, cp = (1 if size is None else size for size in sizes)
    given_backends = {
        "dp": data_parallel_backend,
        "pp": pipeline_parallel_backend,
        "cp": context_parallel_backend,
        "tp": tensor_parallel_backend,
    }
    backends = {dimension: str(name).strip().lower() for dimension, name in given_backends.items() if name}
    for name in backends.values():
        devices.require_backend(name)
    frameworks.require(framework)

    world.start(chosen_port, seconds)
    place = placement.current()
    if backends or any(size is not None for size in sizes):
        mesh.build(mesh.Layout.of(place.world_size, tp, pp, cp), backends, world.timeout())
    else:
        mesh.ensure(world.timeout())
    if framework == "deepspeed":
        frameworks.start_deepspeed()
    elif framework == "horovod":
        frameworks.start_horovod("torch")
    if seed is not None:
        seeds.seed_everything(seeds.stream_seed(seed, mesh.layout().coordinate("dp", place.rank)))
    if verbose:
        info.get_dist_info(verbose=True)
        info.print_dist_setup()
    return place.rank


def setup_torch_distributed(backend: str | None = None, *, verbose: bool = False, **setup: Any) -> dict:
    """`setup_torch` with the same keywords, returning `world_size`, `rank` and `local_rank`."""
    setup_torch(backend, verbose=verbose, **setup)
    return info.query_environment()


def cleanup() -> None:
    """Destroy the process groups. In a notebook they remain for later cells, hidden only from a script."""
    world.stop()


def setup_tensorflow(precision: str | None = None, ngpus: int | None = None) -> int:
    """Start Horovod for TensorFlow, with one visible GPU a rank. Returns the rank.

    `precision` is fp32, or fp16 or bf16 for Keras's mixed precision. `ngpus` limits the GPUs used on a node.
    """
    policy = None if precision is None else _keras_policy(precision)
    limit = None if ngpus is None else options.whole_number(ngpus, "ngpus")
    eager = options.env_flag("TF_EAGER")
    frameworks.require("tensorflow")
    frameworks.require("horovod")
    import tensorflow as tf

    if placement.measured() is None:
        world.place_without_group()
    hvd = frameworks.start_horovod("tensorflow")
    gpus = tf.config.list_physical_devices("GPU")
    if limit is not None and limit > len(gpus):
        raise UsageError(f"ngpus is {limit}, but TensorFlow sees {len(gpus)} GPU(s) on this node.")
    if gpus:
        own = gpus[hvd.local_rank() % (limit or len(gpus))]
        if tf.config.get_visible_devices("GPU") != [own] or not tf.config.experimental.get_memory_growth(own):
            try:
                tf.config.set_visible_devices(own, "GPU")
                tf.config.experimental.set_memory_growth(own, True)
            except RuntimeError as error:
                raise UsageError(
                    "TensorFlow has already taken its GPUs: call setup_tensorflow before any tensor is made."
                ) from error
    if policy is not None:
        tf.keras.mixed_precision.set_global_policy(policy)
    if eager:
        tf.config.run_functions_eagerly(True)
    return hvd.rank()


def _keras_policy(precision: str) -> str:
    name = options.normalize_dtype(str(precision).lower().removeprefix("mixed_"))
    return name if name == "float32" else f"mixed_{name}"


def check(framework: str = "pytorch", backend: str | None = None, port: int | str | None = None) -> None:
    """Set up `pytorch` or `tensorflow`, and prove with one collective that every rank takes part."""
    if options.normalize_framework(framework) == "tensorflow":
        if backend is not None and options.normalize_backend(backend) != "horovod":
            raise UsageError(f"TensorFlow runs with the backend horovod only, not {backend!r}.")
        setup_tensorflow()
        hvd = frameworks.start_horovod("tensorflow")
        answered = int(hvd.allreduce(importlib.import_module("tensorflow").constant(1), op=hvd.Sum))
    else:
        setup_torch(backend, port)
        answered = collectives.all_reduce(1)
    size = info.get_world_size()
    if answered != size:
        raise StartError(f'A sum over {size} ranks gave {answered}. Run "ezpz-nb doctor".')
    get_logger("ezpz_nb.dist").info("All %d rank(s) answered.", size)
