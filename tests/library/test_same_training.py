"""Every backend trains as one process of plain PyTorch does on the joined batch."""

import pytest

from tests.library import training
from tests.library.training import reference
from tests.support.devices import ON_GPU, deepspeed_runs

pytestmark = pytest.mark.accelerator
BACKENDS = {
    "single": ("single", {}),
    "ddp": ("ddp", {}),
    "ddp-sharded": ("ddp", {"shard_optimizer": True}),
    "fsdp": ("fsdp", {}),
    **{f"zero{stage}": ("deepspeed", {"zero_stage": stage}) for stage in range(4)},
}
VARIANTS = {
    "ddp-keywords": ("ddp", {"gradient_as_bucket_view": True, "find_unused_parameters": True}),
    "fsdp-no-reshard": ("fsdp", {"reshard_after_forward": False}),
    "fsdp-offload": ("fsdp", {"cpu_offload": True}),
    "fsdp-hybrid": ("fsdp", {"hybrid_shard": True}),
    "zero2-offload": ("deepspeed", {"zero_stage": 2, "offload_optimizer": True}),
    "zero3-offload": ("deepspeed", {"zero_stage": 3, "offload_optimizer": "cpu", "offload_param": "cpu"}),
    "zero3-recompute": ("deepspeed", {"zero_stage": 3, "activation_checkpointing": True}),
    "zero0-prescale": ("ds", {"prescale_gradients": True, "gradient_predivide_factor": 2}),
}
LOOPS = {
    "plain": {},
    "accumulated": {"gradient_accumulation_steps": 3},
    "clipped": {"clip_norm": 0.1},
    "both": {"gradient_accumulation_steps": 3, "clip_norm": 0.1},
}


def each(table, *leave_out):
    return pytest.mark.parametrize(
        ("name", "options"),
        [
            pytest.param(name, options, id=key, marks=[deepspeed_runs] if name in ("deepspeed", "ds") else [])
            for key, (name, options) in table.items()
            if key not in leave_out
        ],
    )


def assert_same(result, expected):
    for key in ("losses", "weights", "norms"):
        assert result[key] == pytest.approx(expected[key], abs=1e-5), key


@each(BACKENDS)
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_one_loop(two, name, options, loop):
    expected = reference(range(9), **loop)
    assert all(norm > 0.1 for norm in expected["norms"]), "the clipping must bite"
    for result in two.run(training.train, name, range(9), **options, **loop):
        assert_same(result, expected)


@each(VARIANTS)
def test_options_do_not_change_the_result(two, name, options):
    result = two.same(training.train, name, range(6), **options, **LOOPS["both"])
    assert_same(result, reference(range(6), **LOOPS["both"]))


@each(BACKENDS)
def test_an_optimizer_made_beforehand(two, name, options):
    result = two.same(training.train, name, range(4), optimizer="adamw", as_instance=True, **options)
    assert_same(result, reference(range(4), "adamw"))


@each(BACKENDS, "zero0", "zero1", "zero2", "zero3")
def test_clipping_by_value(two, name, options):
    result = two.same(training.train, name, range(4), clip_value=0.02, **options)
    assert_same(result, reference(range(4), clip_value=0.02))


@each(BACKENDS, "zero2", "zero3")
def test_no_sync(two, name, options):
    weights = two.same(training.train_with_no_sync, name, 3, **options)
    assert weights == pytest.approx(reference(range(6), gradient_accumulation_steps=2)["weights"], abs=1e-5)


@each(BACKENDS)
def test_a_scheduler_reaches_the_optimizer(two, name, options):
    weights = two.same(training.train_with_schedule, name, range(4), **options)
    assert weights == pytest.approx(reference(range(2))["weights"], abs=1e-5)


@each(
    {
        f"{precision}-{key}": (name, {**options, "precision": precision})
        for precision in ("bf16", "fp16")
        for key, (name, options) in BACKENDS.items()
        if (name, precision) != ("deepspeed", "fp16") or ON_GPU  # which it lacks on the CPU
    }
)
def test_mixed_precision_is_close_but_not_equal(two, name, options):
    loop = {"gradient_accumulation_steps": 2, "clip_norm": 0.2}
    result = two.same(training.train, name, range(6), **options, **loop)
    expected = reference(range(6), **loop)
    for key in ("losses", "weights", "norms"):
        assert result[key] == pytest.approx(expected[key], abs=0.01), key
    assert result["losses"] != pytest.approx(expected["losses"], abs=1e-6)


@each({**BACKENDS, **VARIANTS}, "ddp-sharded", "fsdp-offload", "fsdp-hybrid", "zero0-prescale")
@pytest.mark.parametrize("where", ["forward", "before backward", "backward", "before step"])
def test_a_fault_costs_only_the_unfinished_update(two, name, options, where):
    result = two.same(training.train_through_fault, name, where, **options)
    expected = reference(range(6), gradient_accumulation_steps=2)
    assert result["weights"] == pytest.approx(expected["weights"], abs=1e-5)


@deepspeed_runs
def test_replicas_that_a_fault_left_out_of_step_are_resynced(two):
    result = two.same(training.train_after_one_rank_missed_an_update, "deepspeed")
    assert "rank 1's weights and optimizer were copied" in result["said"]
    assert result["steps"] == 5
    assert result["weights"] == pytest.approx(reference(range(5), "adamw")["weights"], abs=1e-5)
