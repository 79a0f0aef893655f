"""Hugging Face's Trainer and Lightning go on by their own means, and end with an unbroken run's weights."""

import importlib.util
import time

import pytest

from tests.notebook.helpers import begin, by_rank, fails_on_ranks, on_ranks, stop

MISSING = [name for name in ("transformers", "lightning") if not importlib.util.find_spec(name)]
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(bool(MISSING), reason="needs the extra `frameworks`"),
    pytest.mark.timeout(400),
]

COMMON = """
import os, time
def trip(place, step):
    time.sleep(pace)
    if fault == (place, step) and rank == 1:
        raise ValueError("on purpose")
fault, pace = None, 0
"""
HUGGING_FACE = """
import transformers as t
class Trips(t.TrainerCallback):
    def on_step_begin(self, args, state, control, **_): trip("in a step", state.global_step)
    def on_step_end(self, args, state, control, **_): trip("after a step", state.global_step)
    def on_prediction_step(self, args, state, control, **_): trip("in evaluation", state.global_step)
def make():
    torch.manual_seed(0)
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(50, (40, 8))]
    net = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    arguments = t.TrainingArguments(
        "out", max_steps=14, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, bf16=True,
        logging_steps=1, eval_strategy="epoch", save_steps=4, save_total_limit=1, disable_tqdm=True,
    )
    return t.Trainer(net, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Trips()])
def main():
    global weights
    trainer = make()
    trainer.train()
    weights = [each.tolist() for each in trainer.model.parameters()]
"""
LIGHTNING = """
import lightning as L
from torch.utils.data import DataLoader
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2))
    def training_step(self, x, _):
        loss = (self.net(x) - x).square().mean()
        trip("in a step", self.global_step)
        self.log("loss", loss)
        return loss
    def validation_step(self, x, _):
        trip("in evaluation", self.global_step)
        self.log("validation", (self.net(x) - x).square().mean(), sync_dist=True)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
def main():
    global weights
    L.seed_everything(0, verbose=False)
    net, data = Net(), torch.randn(80, 8)
    trainer = L.Trainer(
        max_steps=14, accumulate_grad_batches=2, log_every_n_steps=1, enable_progress_bar=False, enable_model_summary=False
    )
    trainer.fit(net, DataLoader(data, 4, shuffle=True), DataLoader(data[:8], 4))
    weights = [each.tolist() for each in net.state_dict().values()]
"""
FAULTS = {
    "transformers": [
        ("in a step", 0),
        ("in a step", 5),
        ("in a step", 7),
        ("after a step", 3),
        ("in evaluation", 5),
    ],
    "lightning": [("in a step", 0), ("in a step", 5), ("in a step", 7), ("in evaluation", 5)],
}


@pytest.mark.parametrize("framework", FAULTS)
def test_a_trainer_goes_on_after_errors_stop_and_a_restart(own_kernel, framework):
    nb = own_kernel
    nb.run("%ezpz_cluster restart --reset-flags -n 2")
    on_ranks(nb, COMMON + (LIGHTNING if framework == "lightning" else HUGGING_FACE) + "main()")
    unbroken = by_rank(nb, "weights")
    logged = "get_ipython().run_line_magic('ezpz_metrics', '').dropna(subset='loss')['step'].tolist()"
    steps = nb.value(logged)

    def assert_ends_as_unbroken(story):
        assert by_rank(nb, "weights") == unbroken, story
        assert nb.value(logged) == steps, story
        on_ranks(nb, "weights = None")

    for fault in FAULTS[framework]:
        assert "%ezpz_resume" in fails_on_ranks(nb, f"fault = {fault}\nmain()").error, fault
        on_ranks(nb, "fault = None")
        nb.run("%ezpz_resume")
        assert_ends_as_unbroken(fault)

    cell = begin(nb, "pace = 0.1\nmain()")
    time.sleep(1.5)
    assert "%ezpz_resume" in stop(nb, cell).error
    nb.run("%ezpz_resume --background")
    time.sleep(1)
    nb.run("%ezpz_cluster save\n%ezpz_cluster wait")
    assert_ends_as_unbroken("Stop")
    nb.run("%ezpz_cluster restart\n%ezpz_resume", timeout=120)
    assert_ends_as_unbroken("a snapshot")
    assert nb.value("[*map(str, __import__('pathlib').Path().rglob('resuming-*'))]") == []
