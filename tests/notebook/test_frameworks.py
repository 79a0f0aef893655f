"""Lightning and Hugging Face's trainers, with the real packages."""

import importlib.util

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks, stop
from tests.support.manual import cells_under

MISSING = [name for name in ("lightning", "transformers", "trl") if not importlib.util.find_spec(name)]
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(bool(MISSING), reason="needs the extra `frameworks`"),
    pytest.mark.timeout(240),
]

SETUP = """
import time
import lightning as L, transformers

def flat(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).tolist()

class Fault:
    at = None  # a hook's name and a rank, or "slow"
    @classmethod
    def meet(cls, hook, step):
        assert (cls.at, step) != ((hook, rank), 7), "on purpose"
        if (cls.at, hook) in (("slow", "update"), ("slow validation", "validation")) and step >= 3:
            print("begun"); time.sleep(0.2)

class Net(L.LightningModule):
    def __init__(self):
        super().__init__(); torch.manual_seed(0); self.net = torch.nn.Linear(8, 1)
    def training_step(self, x):
        loss = (self.net(x) - x.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss); self.log("global_step", float(self.global_step)); return loss
    def on_validation_batch_start(self, *_): Fault.meet("validation", self.global_step)
    def validation_step(self, x): self.log("val", x.mean() * 0 + rank, sync_dist=True)
    def on_before_backward(self, _): Fault.meet("backward", self.global_step)
    def on_before_optimizer_step(self, _): Fault.meet("update", self.global_step)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

def lightning_trainer(**options):
    quiet = dict(enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
    return L.Trainer(**{"max_steps": 20, "log_every_n_steps": 5, **quiet, **options})

# Each rank's batches are alike, since Lightning begins a resumed epoch again.
rows = torch.utils.data.DataLoader(torch.linspace(0, 1, 16).view(2, 8).repeat(40, 1), 4)
def own_rows(): return torch.utils.data.DataLoader(rows.dataset[rank::2], 4)

class Faulty(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_): Fault.meet("update", state.global_step)

def gpt():
    torch.manual_seed(0)
    still = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, **still))

HF = dict(output_dir="out", max_steps=12, logging_steps=4, use_cpu=True, save_strategy="no", disable_tqdm=True, report_to=[])
def hf_trainer(**options):
    model, data = gpt(), [{"input_ids": x, "labels": x} for x in torch.randint(50, (400, 8))]
    return transformers.Trainer(model, transformers.TrainingArguments(**HF, **options), train_dataset=data, eval_dataset=data[:8], callbacks=[Faulty()])
"""


@pytest.fixture(scope="module")
def ranks(own_kernel):
    own_kernel.run("%ezpz_cluster start -n 2")
    own_kernel.run(f"%%distributed\n{SETUP}", timeout=180)
    return own_kernel


def table(kernel, *columns, flags=""):
    kernel.run(f"df = %ezpz_metrics {flags}")
    return kernel.value(f"df[{[*columns]}].dropna().values.tolist()")


def go_on(kernel, heading):
    on_ranks(kernel, "Fault.at = None")
    kernel.run(cells_under(heading)[1])


@pytest.mark.parametrize("options", ["", "strategy='ddp', devices=2, accelerator='cpu', logger=False"])
def test_lightning_takes_the_ranks_and_its_metrics_arrive(ranks, options):
    cell = on_ranks(
        ranks, f"model = Net(); trainer = lightning_trainer({options}); trainer.fit(model, rows, rows)"
    )
    assert "lightning · step 19" in cell.text
    first, second = by_rank(ranks, "trainer.world_size, flat(model), trainer.callback_metrics['loss'].item()")
    assert first[:2] == second[:2] and first[0] == 2
    losses = table(ranks, "step", "loss")
    assert [step for step, _ in losses] == [4, 9, 14, 19] and losses[-1][1] == pytest.approx(first[2])
    assert table(ranks, "step", "epoch", "val") == [[9, 0, 0.5], [19, 1, 0.5]]


def test_lightning_stays_on_the_cpu_of_ranks_whose_node_has_a_gpu(ranks):
    code = """from unittest import mock
with mock.patch.object(L.pytorch.accelerators.CUDAAccelerator, 'is_available', lambda *_: True):
    strategies = ['auto', 'ddp', L.pytorch.strategies.DDPStrategy()]
    chosen = {type(lightning_trainer(strategy=each).accelerator).__name__ for each in strategies}"""
    on_ranks(ranks, code)
    assert by_rank(ranks, "chosen") == [{"CPUAccelerator"}] * 2


def test_what_goes_straight_to_lightnings_logger_arrives_once(ranks):
    loggers = "[L.pytorch.loggers.CSVLogger(name) for name in 'ab']"
    monitor = "L.pytorch.callbacks.LearningRateMonitor()"
    on_ranks(
        ranks, f"lightning_trainer(max_steps=10, logger={loggers}, callbacks=[{monitor}]).fit(Net(), rows)"
    )
    assert table(ranks, "step", "lr-Adam") == [[step, pytest.approx(0.01 * 0.9**step)] for step in (4, 9)]


def test_the_users_own_run_stays_the_latest_and_logging_can_be_turned_off(ranks):
    on_ranks(ranks, "ezpz.log(loss=-1.0); lightning_trainer(max_steps=5).fit(Net(), rows)")
    assert table(ranks, "step", "loss") == [[0, -1]]
    assert len(table(ranks, "loss", flags="--run lightning")) == 1
    ranks.run("%env EZPZ_NB_AUTOLOG=0")
    try:
        assert "· step" not in on_ranks(ranks, "lightning_trainer().fit(Net(), rows)").text
    finally:
        ranks.run("%env EZPZ_NB_AUTOLOG=1")


def test_lightning_trains_alone_in_a_cell_for_one_rank(ranks):
    on_ranks(
        ranks,
        "alone = lightning_trainer(); alone.fit(Net(), rows); assert alone.world_size == 1",
        "--ranks 1",
    )


@pytest.mark.parametrize("fault", [("update", 0), ("backward", 1), "slow"], ids=str)
def test_lightning_goes_on_from_a_fault_as_if_unbroken(ranks, fault):
    make = "model, loader = Net(), own_rows(); trainer = lightning_trainer(use_distributed_sampler=False)"
    on_ranks(ranks, f"{make}; trainer.fit(model, loader); unbroken = flat(model)")
    cell = ranks.send(f"%%distributed\nFault.at = {fault!r}; {make}\ntrainer.fit(model, loader)")
    if fault == "slow":
        ranks.wait_for_text(cell, "begun")
        assert "Stopped" in stop(ranks, cell).error and "SystemExit" not in cell.error
    else:
        assert "on purpose" in ranks.finish(cell).error and len(cell.error.splitlines()) < 45
    first, second = by_rank(ranks, "flat(model), trainer.global_step")
    assert first == second and 3 <= first[1] < 20
    on_ranks(ranks, "Fault.at = None; trainer.save_checkpoint('reached.ckpt')")
    on_ranks(
        ranks, "lightning_trainer(use_distributed_sampler=False).fit(model, loader, ckpt_path='reached.ckpt')"
    )
    assert by_rank(ranks, "flat(model) == unbroken") == [True, True]
    steps = table(ranks, "step", "global_step")
    assert steps and all(charted == own for charted, own in steps)


@pytest.mark.parametrize("fault", [("validation", 1), "slow validation"], ids=str)
def test_lightning_trains_on_in_training_mode_after_a_fault_in_validation(ranks, fault):
    code = f"""Fault.at = {fault!r}; model = Net(); model.frozen = torch.nn.Dropout().eval(); modes = set()
trainer = lightning_trainer(val_check_interval=7); trainer.fit(model, rows, rows)"""
    cell = ranks.send(f"%%distributed\n{code}")
    if fault == "slow validation":
        ranks.wait_for_text(cell, "begun")
        ranks.interrupt()
    assert not ranks.finish(cell).ok
    code = """Fault.at = None; trainer.save_checkpoint("reached.ckpt")
model.net.register_forward_hook(lambda net, *_: modes.add((net.training, model.frozen.training)))
lightning_trainer(val_check_interval=7).fit(model, rows, rows, ckpt_path="reached.ckpt")"""
    on_ranks(ranks, code)
    assert by_rank(ranks, "modes") == [{(True, False)}] * 2


def test_fabric_takes_the_ranks_and_stays_in_step(ranks):
    loop = """
fabric = L.Fabric(); fabric.launch()
net = torch.nn.Linear(8, 1)
net, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
for step, x in enumerate(own_rows()):
    optimizer.zero_grad(); fabric.backward(net(x).sum()); fabric.log("twice", 2 * step, step)
    assert (step, rank) != (2, 1)
    optimizer.step()
"""
    assert "copied from rank 0 to rank 1" in fails_on_ranks(ranks, loop).error
    first, second = by_rank(ranks, "fabric.world_size, flat(net)")
    assert first == second and first[0] == 2
    assert table(ranks, "step", "twice") == [[0, 0], [1, 2], [2, 4]]


def test_accelerate_stays_in_step_with_its_scheduler(ranks):
    loop = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
net = torch.nn.Linear(8, 1); optimizer = torch.optim.Adam(net.parameters())
net, optimizer, scheduler = accelerator.prepare(net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
for step, x in enumerate(own_rows()):
    with accelerator.accumulate(net):
        accelerator.backward(net(x).sum())
        assert (step, rank) != (5, 1)
        optimizer.step(); scheduler.step(); optimizer.zero_grad()
"""
    assert "nothing was copied" not in fails_on_ranks(ranks, loop).error
    first, second = by_rank(ranks, "flat(net), scheduler.state_dict()['last_epoch']")
    assert first == second and first[1] == 6


def test_what_transformers_logs_is_one_row_a_step(ranks):
    on_ranks(ranks, "trainer = hf_trainer(eval_strategy='steps', eval_steps=4); trainer.train()")
    logged = by_rank(
        ranks, "[[row['step'], row['loss']] for row in trainer.state.log_history if 'loss' in row]"
    )[0]
    assert table(ranks, "step", "loss") == logged and ranks.value("len(df)") == 3
    assert len(table(ranks, "loss", "eval_loss", "epoch")) == 3


def test_what_trl_adds_arrives_too(ranks):
    code = """
import datasets, tokenizers, trl
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, "end"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
data = datasets.Dataset.from_dict({"text": ["a b a b "] * 32})
trl.SFTTrainer(gpt(), trl.SFTConfig(**HF, bf16=False), train_dataset=data, processing_class=tokenizer).train()
"""
    on_ranks(ranks, code)
    assert len(table(ranks, "loss", "mean_token_accuracy")) == 3


@pytest.mark.parametrize("fault", [("update", 0), "slow"], ids=str)
def test_transformers_goes_on_from_a_fault_as_if_unbroken(ranks, fault):
    make = "trainer = hf_trainer(gradient_accumulation_steps=2)"
    on_ranks(ranks, f"{make}; trainer.train(); unbroken = flat(trainer.model)")
    cell = ranks.send(f"%%distributed\nFault.at = {fault!r}; {make}\ntrainer.train()")
    if fault == "slow":
        ranks.wait_for_text(cell, "begun")
        stop(ranks, cell)
    else:
        assert ranks.finish(cell).error.count("had come apart") == 1 and len(cell.error.splitlines()) < 45
    assert "has not followed" not in cell.error
    if fault == "slow":
        go_on(ranks, "From Hugging Face")
    else:  # only rank 1 has made the update, and the Trainer has no means to go on from inside a step
        assert "cannot go on exactly" in ranks.fail("%ezpz_resume").error
        on_ranks(
            ranks, "Fault.at = None; trainer._save_checkpoint(trainer.model, trial=None); dist.barrier()"
        )
        on_ranks(ranks, "trainer.train(resume_from_checkpoint=True)")
    assert by_rank(ranks, "flat(trainer.model) == unbroken") == [True, True]


def test_transformers_saves_after_a_fault_just_after_a_report(ranks):
    failing = "trainer.compute_loss = lambda *a, own=trainer.compute_loss, **k: 1 / 0 if (rank, trainer.state.global_step) == (1, 4) else own(*a, **k)"
    fails_on_ranks(ranks, f"trainer = hf_trainer(gradient_accumulation_steps=2); {failing}\ntrainer.train()")
    on_ranks(ranks, "trainer._save_checkpoint(trainer.model, trial=None)")
    assert by_rank(ranks, "trainer.state.global_step") == [4, 4]


def test_the_manuals_cells(ranks):
    ranks.run(cells_under("From Hugging Face")[0])
    assert len(table(ranks, "loss")) == 10
    on_ranks(ranks, "limit = 35")
    ranks.fail(
        cells_under("From Lightning")[0].replace("loss = (", "assert self.global_step < limit; loss = (")
    )
    on_ranks(ranks, "limit = 100")
    go_on(ranks, "From Lightning")
    assert [step for step, _ in table(ranks, "step", "loss")] == [*range(9, 100, 10)]


def test_a_dead_rank_gets_lightnings_model_from_its_peer(ranks):
    dies = "Fault.meet = lambda hook, step: (hook, step, rank) == ('backward', 5, 1) and __import__('os')._exit(1)"
    fails_on_ranks(ranks, f"{dies}\nmodel = Net(); lightning_trainer().fit(model, rows)")
    ranks.run("%ezpz_cluster restart --keep-variables", timeout=180)
    first, second = by_rank(ranks, "flat(model)")
    assert first == second != by_rank(ranks, "flat(Net())")[0]
