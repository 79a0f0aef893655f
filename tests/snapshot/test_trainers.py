"""Accelerate, Hugging Face's trainers, PEFT and Lightning go on after a restore, a push or a pull."""

import importlib.util

import pytest

from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks

MISSING = [name for name in ("lightning", "peft", "timm", "trl") if not importlib.util.find_spec(name)]
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(bool(MISSING), reason="needs the extra `frameworks`"),
    pytest.mark.timeout(400),
]

LIGHTNING = """
import lightning as L, torchmetrics
def flat(module): return torch.cat([each.detach().flatten() for each in module.parameters()]).tolist()
def loader(): return torch.utils.data.DataLoader(torch.linspace(0, 1, 256).view(32, 8), 2, shuffle=True)
class Net(L.LightningModule):
    stops = True
    def __init__(self, width=8):
        super().__init__(); self.save_hyperparameters(); self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(width, 1))
        self.mean = torchmetrics.MeanMetric()
    def training_step(self, x):
        assert not (self.stops and self.global_step == 3), "in place of Stop"
        loss = self.net(x).square().mean(); self.mean(loss); self.log("loss", self.mean); return loss
    def validation_step(self, x): self.log("val", self.net(x).mean(), sync_dist=True)
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.01)
L.seed_everything(5)
fabric = L.Fabric(precision="bf16-mixed"); fabric.launch(); woven = torch.nn.Linear(8, 1)
woven, woven_optimizer = fabric.setup(woven, torch.optim.Adam(woven.parameters(), 0.1))
woven_rows = fabric.setup_dataloaders(loader())
def more_fabric():
    for x in woven_rows:
        woven_optimizer.zero_grad(); fabric.backward(woven(x).square().mean()); woven_optimizer.step()
    return flat(woven)
more_fabric()
lit = Net(); lightning = L.Trainer(max_steps=6, precision="bf16-mixed", enable_checkpointing=False, log_every_n_steps=1)
def more_lightning():
    lit.stops, step = False, lit.global_step
    lightning.save_checkpoint("reached.ckpt"); lightning.fit_loop.epoch_loop.max_steps += 5
    lightning.fit(lit, loader(), ckpt_path="reached.ckpt")
    return step, flat(lit), lightning.validate(lit, loader(), verbose=False)
lightning.fit(lit, loader(), loader())
"""
TRL = """
import datasets, peft, tokenizers, transformers, trl
class Stop(transformers.TrainerCallback):
    is_due = True
    def on_step_end(self, args, state, control, **_):
        if self.is_due and state.global_step == 3:
            self.is_due = False; raise ValueError("in place of Stop")
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, "end"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
texts = datasets.Dataset.from_dict({"text": [" ".join("ab"[int(bit)] for bit in f"{n:05b}") for n in range(18)]})
gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
settings = trl.SFTConfig("out", max_steps=5, save_steps=2, logging_steps=1, learning_rate=0.01, per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True, use_cpu=True, disable_tqdm=False)
trainer = trl.SFTTrainer(gpt, settings, train_dataset=texts, eval_dataset=texts, processing_class=tokenizer, callbacks=[Stop()], peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
def more_trl():
    step, before = trainer.state.global_step, trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    return step, before, trainer.state.global_step, flat(trainer.model)
trainer.train()
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
net = torch.nn.Linear(8, 1); optimizer = torch.optim.Adam(net.parameters(), 0.1)
net, optimizer, schedule, rows = accelerator.prepare(net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), loader())
def more_accelerate(batches=99):
    outputs = []
    for _, x in zip(range(batches), rows):
        with accelerator.accumulate(net):
            outputs += accelerator.gather_for_metrics(net(x).detach()).tolist()
            accelerator.backward(net(x).square().mean()); optimizer.step(); schedule.step(); optimizer.zero_grad()
    return outputs, flat(net), int(optimizer.state_dict()["state"][0]["step"]), schedule.get_last_lr()
more_accelerate(4);
"""
KINDS = ("accelerate", "trl", "lightning", "fabric")
GO_ON = "{" + ", ".join(f"{kind!r}: more_{kind}()" for kind in KINDS) + "}"


@pytest.fixture(scope="module")
def ranks(own_kernel):
    """Both trainers have been stopped with their progress bars open."""
    own_kernel.run("%ezpz_cluster start -n 2")
    for code in (LIGHTNING, TRL):
        assert "in place of Stop" in own_kernel.fail(f"%%distributed\n{code}", timeout=180).error
    on_ranks(own_kernel, ACCELERATE)
    return own_kernel


def test_all_go_on_in_new_processes_and_again_in_the_same_ones(ranks):
    for restart in ("%ezpz_cluster restart\n", ""):
        said = ranks.run("%ezpz_cluster save trainers").text
        unbroken = by_rank(ranks, GO_ON)
        said += ranks.run(f"{restart}%ezpz_cluster restore trainers", timeout=180).text
        assert "Not saved" not in said and "Not restored" not in said, said
        for found, expected in zip(by_rank(ranks, GO_ON), unbroken):
            assert [kind for kind in KINDS if found[kind] != expected[kind]] == []


def test_a_restore_that_is_refused_leaves_the_shared_state(ranks):
    code = """class Part:
    def __setstate__(self, state): 1 / 0
fragile = torch.nn.Linear(1, 1); fragile.part = Part(); fragile.part.size = 1"""
    on_ranks(ranks, code)
    ranks.run("%ezpz_cluster save fragile")
    on_ranks(ranks, "accelerator.gradient_accumulation_steps += 1")
    try:
        assert "`fragile`" in ranks.fail("%ezpz_cluster restore fragile").error
        assert by_rank(ranks, "accelerate.state.GradientState().num_steps") == [4, 4]
    finally:
        on_ranks(ranks, "del fragile; accelerator.gradient_accumulation_steps -= 1")


def test_prepared_objects_are_pulled_as_they_were_before_and_train_in_the_notebook(ranks):
    code = """import io, torch
%ezpz_pull net optimizer schedule
before = net.weight.tolist(); net(torch.ones(8)).backward(); optimizer.step(); schedule.step()
assert net.weight.tolist() != before and vars(net).keys() == vars(torch.nn.Linear(1, 1)).keys()
assert type(optimizer) is torch.optim.Adam and schedule.optimizer is optimizer
torch.save(net, io.BytesIO())"""
    ranks.run(code)
    assert "`accelerator` cannot be sent" in ranks.fail("%ezpz_pull accelerator").error


def test_a_trainer_is_pulled_with_a_model_that_works(ranks):
    said = ranks.run("import torch\n%ezpz_pull trainer lit", timeout=180).text
    assert "Not sent: `trainer.accelerator`" in said
    ranks.run(
        "trainer.model.merge_and_unload().generate(torch.ones(1, 2).long(), max_new_tokens=2); lit.net(torch.ones(8))"
    )
    assert ranks.value("(trainer.args.world_size, trainer.state.global_step > 0)") == (1, True)


def test_a_trainer_is_saved_while_it_runs(ranks):
    code = """class Slow(transformers.TrainerCallback):
    def on_step_end(self, *_, **__): __import__("time").sleep(0.05)
plain = transformers.TrainingArguments("running", max_steps=10**6, logging_steps=1, save_strategy="no", use_cpu=True, bf16=True)
sentences = [{"input_ids": each, "labels": each} for each in torch.arange(108).view(18, 6) % 8]
running = transformers.Trainer(transformers.GPT2LMHeadModel(gpt.config), plain, train_dataset=sentences, callbacks=[Slow()])"""
    ranks.run("%ezpz_cluster save before-running")
    on_ranks(ranks, code)
    try:
        ranks.wait_for_text(on_ranks(ranks, "running.train()", "--background"), "loss")
        assert "Not saved" not in ranks.run("%ezpz_cluster save running").text
        ranks.run("%ezpz_cluster interrupt\n%ezpz_cluster restore running")
        on_ranks(ranks, "reached = running.state.global_step; running.args.max_steps = 2; running.train()")
        found = by_rank(ranks, "reached, len(running.predict(sentences).predictions), flat(running.model)")
        assert found[0] == found[1] and found[0][0] > 0 and found[0][1] == 18
    finally:  # new TrainingArguments empty the state that all of Accelerate's objects share
        ranks.run("%ezpz_cluster restore before-running\n%distributed del running, plain")


def test_a_dead_rank_gets_its_own_number_with_its_peers_state(ranks):
    ranks.run("%ezpz_cluster save before-death")
    fails_on_ranks(ranks, "more_accelerate(2); rank and __import__('os')._exit(1); dist.barrier()")
    ranks.run("%ezpz_cluster restart --keep-variables", timeout=180)
    numbers = "accelerator.process_index, optimizer.accelerator_state.local_process_index, accelerate.PartialState().process_index"
    assert by_rank(ranks, numbers) == [(0, 0, 0), (1, 1, 1)]
    first, second = by_rank(ranks, "accelerator.step, more_accelerate()")
    assert first == second
