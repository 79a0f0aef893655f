"""Each kind of model and trainer, built around one small network. The ranks and the tests both import this.

All ranks get the same batch, so the mean of their gradients is the gradient of one process.
"""

import importlib.util
import time

import torch
import torch.distributed as dist
from torch import nn

from ezpz_nb.compat.abilities import torch_version

KINDS = {}
fault = None  # "error" or "hang": what rank 1 does in its next forward pass


class Trap(nn.Module):
    def forward(self, x):
        spring()
        return x


@torch.compiler.disable
def spring():
    global fault
    what, fault = fault, None
    if what and dist.get_rank() == 1:
        if what == "error":
            raise ValueError("on purpose")
        print("hanging")
        time.sleep(60)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), Trap(), nn.Linear(4, 3))


def batch():
    return torch.linspace(-1, 1, 16).view(4, 4)


def loss_of(output, target=None):
    return output.square().mean()


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, **options)


class Plain:
    """One process's training, which every other kind must match."""

    since = (2, 1)  # the oldest torch on which it works with CPUs
    needs = None  # a package
    pulled = "{}.model"  # gives the model, or else a dict of its parameters

    def __init_subclass__(cls):
        if torch_version() >= cls.since and (not cls.needs or importlib.util.find_spec(cls.needs)):
            KINDS[cls.__name__] = cls

    def __init__(self):
        self.model = self.wrap(network())
        self.optimizer = self.make_optimizer()

    def wrap(self, model):
        return model

    def make_optimizer(self):
        return sgd(self.model.parameters(), foreach=False)

    def step(self):
        self.optimizer.zero_grad()
        loss_of(self.model(batch())).backward()
        self.optimizer.step()


class DDP(Plain):
    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model)


class CompiledDDP(DDP):
    since = (2, 6)

    def wrap(self, model):
        return super().wrap(torch.compile(model, backend="eager"))


class ZeroRedundancy(DDP):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)


class FSDP1(Plain):
    since = (2, 9)
    use_orig_params = False

    def wrap(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        options = {"device_id": torch.device("cpu"), "use_orig_params": self.use_orig_params}
        model[2] = FullyShardedDataParallel(model[2], **options)
        return FullyShardedDataParallel(model, **options)


class FSDP1WithOriginalParameters(FSDP1):
    use_orig_params = True


class FSDP2(Plain):
    since = (2, 9)

    def wrap(self, model):
        from torch.distributed.fsdp import fully_shard

        for module in (model[0], model[2], model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        return model


class FSDP2OverCheckpointedBlock(FSDP2):
    def wrap(self, model):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model[2] = checkpoint_wrapper(model[2])
        return super().wrap(model)


class TensorParallel(Plain):
    since = (2, 7)

    def wrap(self, model):
        from torch.distributed.tensor import parallel

        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)


class Pipeline(Plain):
    since = (2, 9)

    def wrap(self, model):
        from torch.distributed import pipelining

        own_layers = model[:2] if dist.get_rank() == 0 else model[2:]
        stage = pipelining.PipelineStage(own_layers, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = pipelining.ScheduleGPipe(stage, 1, loss_fn=loss_of)
        return own_layers

    def step(self):
        self.optimizer.zero_grad()
        if dist.get_rank() == 0:
            self.schedule.step(batch())
        else:
            self.schedule.step(target=batch())
        self.optimizer.step()


class DeepSpeedStage2(Plain):
    needs = "deepspeed"
    zero = {"stage": 2}

    def __init__(self):
        from ezpz_nb.dist.frameworks import start_deepspeed

        model = network()
        zero = {**self.zero, "reduce_bucket_size": 600}
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_optimization": zero}
        config["zero_allow_untested_optimizer"] = True
        self.model, *_ = start_deepspeed().initialize(
            model=model, optimizer=sgd(model.parameters()), config=config
        )

    def step(self):
        self.model.backward(loss_of(self.model(batch())))
        self.model.step()


class DeepSpeedStage3(DeepSpeedStage2):
    zero = {"stage": 3, "param_persistence_threshold": 0}
    pulled = "dict({}.model.module.named_parameters())"


class Accelerate(Plain):
    needs = "accelerate"

    def __init__(self):
        from accelerate import Accelerator

        super().__init__()
        self.accelerator = Accelerator(cpu=True)
        self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)

    def step(self):
        self.optimizer.zero_grad()
        self.accelerator.backward(loss_of(self.model(batch())))
        self.optimizer.step()


class _WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return {"loss": loss_of(self.net(x[0]))}


class Transformers(Plain):
    needs = "transformers"

    def step(self):
        import tempfile

        from transformers import Trainer, TrainingArguments

        with tempfile.TemporaryDirectory() as folder:
            options = {"max_grad_norm": 0, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
            arguments = TrainingArguments(
                folder, max_steps=1, per_device_train_batch_size=1, use_cpu=True, **options
            )
            constant = torch.optim.lr_scheduler.LambdaLR(self.optimizer, _constant)
            data = [{"x": batch()}] * 2
            Trainer(
                _WithLoss(self.model), arguments, train_dataset=data, optimizers=(self.optimizer, constant)
            ).train()


def _constant(step):
    return 1


class Lightning(Plain):
    needs = "lightning"

    def step(self):
        import lightning

        model, optimizer = self.model, self.optimizer

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model

            def training_step(self, x):
                return loss_of(self.net(x[0]))

            def configure_optimizers(self):
                return optimizer

        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", **dict.fromkeys(off, False))
        trainer.fit(Module(), torch.utils.data.DataLoader([batch()] * 2))
