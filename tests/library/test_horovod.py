"""Horovod, for torch and TensorFlow. Its environment is also the test of Python 3.9 and torch 2.1."""

import json
import os
from pathlib import Path

import pytest

from tests.library import training, with_horovod
from tests.library.ranks import Ranks, environment, run_command
from tests.library.training import reference
from tests.support.kernel import Kernel

PREFIX = os.environ.get("EZPZ_NB_HOROVOD_ENV")
PYTHON = str(Path(PREFIX or "").absolute() / "bin" / "python")
pytestmark = [
    pytest.mark.horovod,
    pytest.mark.skipif(not PREFIX, reason="EZPZ_NB_HOROVOD_ENV does not name an environment with Horovod"),
]
BOTH = {"gradient_accumulation_steps": 3, "clip_norm": 0.1}


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2, PYTHON)
    yield ranks
    ranks.close()


def near(expected, tolerance=1e-5):
    return pytest.approx(expected, abs=tolerance)


def test_it_is_python_3_9(ranks):
    assert ranks.run(with_horovod.versions) == [((3, 9), 0, 2), ((3, 9), 1, 2)]


@pytest.mark.parametrize(
    "loop", [{}, {"gradient_accumulation_steps": 3}, {"clip_norm": 0.1}, {"clip_value": 0.02}, BOTH], ids=str
)
def test_one_loop(ranks, loop):
    expected = reference(range(9), **loop)
    for result in (
        ranks.same(training.train, "horovod", range(9), **loop),
        ranks.same(with_horovod.train_as_in_a_notebook, training.train, range(9), **loop),
        ranks.same(training.train, "ddp", range(9), shard_optimizer=True, **loop),
    ):
        assert all(result[key] == near(expected[key]) for key in expected)


@pytest.mark.parametrize(
    ("options", "plain", "tolerance"),
    [
        ({"optimizer": "adamw", "as_instance": True}, {"optimizer": "adamw"}, 1e-5),
        ({"op": "Sum"}, {"scale": 2}, 1e-5),
        ({"gradient_predivide_factor": 2}, {}, 1e-5),
        ({"fp16_compression": True}, {}, 1e-3),
        ({"precision": "bf16"}, {}, 1e-2),
    ],
    ids=str,
)
def test_options(ranks, options, plain, tolerance):
    weights = ranks.same(training.train, "hvd", range(4), **options)["weights"]
    expected = reference(range(4), **plain)["weights"]
    assert weights == near(expected, tolerance)
    assert tolerance == 1e-5 or weights != near(expected, 1e-6)


def test_adasum_combines_the_two_updates(ranks):
    import torch

    model, expected = training.build(), []
    for parameter in model.parameters():
        losses = (
            torch.nn.functional.cross_entropy(model(x), y)
            for x, y in (training.batch(0, r, 2) for r in (0, 1))
        )
        a, b = (-0.2 * torch.autograd.grad(loss, parameter)[0].flatten() for loss in losses)
        update = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        expected += (parameter.flatten() + update).tolist()
    assert ranks.same(training.train, "horovod", [0], op="adasum")["weights"] == near(expected)
    result = ranks.same(with_horovod.train_as_in_a_notebook, training.train, [0], op="adasum")
    assert result["weights"] == near(expected)


def test_no_sync_schedulers_and_faults(ranks):
    accumulated = near(reference(range(6), gradient_accumulation_steps=2)["weights"])
    assert ranks.same(training.train_with_no_sync, "horovod", 3) == accumulated
    assert ranks.same(training.train_with_schedule, "horovod", range(4)) == near(
        reference(range(2))["weights"]
    )
    for where in ("forward", "backward", "before step"):
        result = ranks.same(with_horovod.train_as_in_a_notebook, training.train_through_fault, where)
        assert result["weights"] == accumulated


def test_replicas_that_a_fault_left_out_of_step_are_resynced(ranks):
    result = ranks.same(with_horovod.train_as_in_a_notebook, training.train_after_one_rank_missed_an_update)
    assert (result["steps"], result["weights"]) == (5, near(reference(range(5), "adamw")["weights"]))


def test_optimizer_state_is_broadcast(ranks):
    assert ranks.same(with_horovod.with_a_used_optimizer) == near(reference(range(4), "adamw")["weights"])


def test_a_model_can_be_wrapped_again(ranks):
    weights, message = ranks.same(with_horovod.wrapped_twice)
    assert weights == near(reference(range(3))["weights"])
    assert "already wrapped this optimizer" in message


def test_a_checkpoint_resumes_here_and_on_a_newer_torch(ranks, tmp_path):
    expected = near(reference(range(6), "adamw")["weights"])
    ranks.run(training.train_and_save, "horovod", range(3), tmp_path)
    assert ranks.same(training.load_and_train, "horovod", range(3, 6), tmp_path)["weights"] == expected
    assert training.load_and_train("single", range(3, 6), tmp_path)["weights"] == expected


def test_batch_norms_are_converted(ranks):
    converted, same_tensors, message = ranks.same(with_horovod.batch_norms)
    assert (converted, same_tensors) == (True, True)
    assert "needs GPUs" in message


def test_what_torch_2_1_lacks_is_refused(ranks):
    fsdp, mesh, half = ranks.same(with_horovod.too_new)
    assert "torch 2.6 or newer" in fsdp
    assert "torch 2.5 or newer" in mesh
    assert "cannot run float16" in half
    members, message = ranks.same(with_horovod.tensor_parallel_group)
    assert members == 2
    assert "averages over all ranks" in message


def test_the_smoke_test(ranks, tmp_path):
    accuracy, output = ranks.run(with_horovod.smoke_test, tmp_path)[0]
    assert accuracy > 0.85
    assert "Passed: 2 rank(s)" in output


TENSORFLOW = """
import json, sys
import ezpz_nb as ezpz
rank = ezpz.setup_tensorflow(precision="bf16")
import horovod.tensorflow as hvd, tensorflow as tf

x, weight = tf.constant([[1.0, 2.0], [3.0, 5.0]])[rank], tf.Variable(1.0)
with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
    loss = tf.reduce_sum((weight * x) ** 2)
ezpz.check("tensorflow", "horovod")
with open(f"{rank}.json", "w") as file:
    json.dump([
        float(tape.gradient(loss, [weight])[0]), tf.keras.mixed_precision.global_policy().name,
        tf.config.functions_run_eagerly(), ezpz.get_rank(), ezpz.get_world_size(), "torch" in sys.modules,
    ], file)
"""


def test_tensorflow(tmp_path):
    (tmp_path / "script.py").write_text(TENSORFLOW)
    status, output = run_command(
        ["mpiexec", "-n", "2", PYTHON, "script.py"], tmp_path, PYTHON, TF_EAGER="true"
    )
    assert status == 0, output
    assert "All 2 rank(s) answered." in output
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [
            39.0,
            "mixed_bfloat16",
            True,
            rank,
            2,
            False,
        ]


@pytest.mark.timeout(240)
def test_a_notebook_trains_and_survives_an_error(tmp_path):
    kernel = Kernel(tmp_path, environment(PYTHON), PYTHON)
    try:
        kernel.run("%load_ext ezpz_nb")
        kernel.run("%ezpz_cluster start -n 2 --backend horovod", timeout=120)
        kernel.run(
            "%%distributed\nfrom tests.library import training\n"
            "b = training.start('horovod', gradient_accumulation_steps=2)\n_ = training.loop(b, range(2))"
        )
        failure = kernel.fail(
            "%%distributed\nfor index in range(50, 54):\n"
            "    b.backward(training.loss_of(b, index))\n    assert rank == 0 or index < 51, 'mine'\n    b.step()"
        )
        assert "mine" in failure.error
        kernel.run("%distributed weights = training.loop(b, range(2, 6))['weights']")
        kernel.run("%ezpz_pull weights --all")
        assert (
            kernel.value("weights")
            == [near(reference(range(6), gradient_accumulation_steps=2)["weights"])] * 2
        )
        cell = kernel.run(
            "%%distributed\nezpz.setup_tensorflow()\nimport horovod.tensorflow as hvd, tensorflow as tf\n"
            "print('mean', float(hvd.allreduce(tf.constant(float(rank)))))",
            timeout=120,
        )
        assert "mean 0.5" in cell.text
    finally:
        kernel.close()
