"""Modules and tensors that torch's own pickling refuses or changes, through a snapshot and a push."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from ezpz_nb.snapshot import folders
from tests.snapshot.test_variables import run
from tests.state.moving import moved_twice  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore")
with_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")

MAKE = """
import copy
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
class Twice(nn.Module):
    def forward(self, weight): return 2 * weight
class NoDecay(nn.Parameter):
    def __new__(cls, size, group): return super().__new__(cls, torch.rand(size))
    def __init__(self, size, group): self.group = group
def with_bias(layer, bias):
    layer.bias = bias; return layer
class Marked(torch.Tensor): pass
def with_hook(layer, after=torch.sin):
    layer.register_forward_hook(lambda *given: after(given[2])); return layer
def layers(): return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4)))
class Recurrent(nn.GRU):
    def forward(self, x): return super().forward(x)[0]
torch.manual_seed(0); x = torch.randn(6, 4)
net = {}
opt = torch.optim.Adam(net.parameters(), 0.1)
def step():
    torch.manual_seed(1); opt.zero_grad(); loss = (net(x) - x).square().mean(); loss.backward(); opt.step()
    return loss.item()
"""
MODELS = [
    "parametrizations.weight_norm(nn.Linear(4, 4))",
    "parametrizations.spectral_norm(nn.Linear(4, 4))",
    "parametrizations.orthogonal(nn.Linear(4, 4))",
    "parametrizations.weight_norm(Recurrent(4, 4), 'weight_hh_l0')",
    "copy.deepcopy(parametrize.register_parametrization(parametrizations.weight_norm(nn.Linear(4, 4)), 'bias', Twice()))",
    "nn.utils.weight_norm(nn.Linear(4, 4))",
    "nn.utils.spectral_norm(nn.Linear(4, 4))",
    "prune.l1_unstructured(nn.Linear(4, 4), 'weight', 0.5)",
    "with_bias(nn.Linear(4, 4), NoDecay(4, 'biases'))",
    "with_bias(nn.Linear(4, 4), nn.Parameter(torch.ones(4).as_subclass(Marked)))",
    "with_hook(torch.fx.symbolic_trace(layers()))",
    "with_hook(nn.Linear(4, 4), torch.ops.aten.tanh.default)",
    "with_hook(nn.Linear(4, 4), torch.ops.aten.gelu)",
    pytest.param("torch.jit.script(layers())", marks=with_torchscript),
    pytest.param("with_hook(torch.jit.trace(layers().eval(), x))", marks=with_torchscript),
    pytest.param("nn.Sequential(torch.jit.script(layers()), nn.Linear(4, 4))", marks=with_torchscript),
    pytest.param(
        "torch.jit.script(nn.Sequential(torch.jit.trace(nn.Linear(4, 4), x))).eval()", marks=with_torchscript
    ),
]


@pytest.mark.parametrize("model", MODELS)
def test_it_trains_on_as_it_would_have(moved_twice, model):
    old = run(MAKE.format(model) + "step();")
    new = moved_twice(old)
    trained = new["opt"].param_groups[0]["params"]
    assert list(map(id, trained)) == list(map(id, new["net"].parameters()))
    assert list(new["net"].state_dict()) == list(old["net"].state_dict())
    assert [new["step"]() for _ in range(3)] == [old["step"]() for _ in range(3)]


def test_a_parametrization_can_still_be_removed(moved_twice):
    new = moved_twice(
        run(MAKE.format("nn.Sequential(*(parametrizations.weight_norm(nn.Linear(4, 4)) for _ in 'ab'))"))
    )
    before = new["net"](new["x"])
    torch.nn.utils.parametrize.remove_parametrizations(new["net"][0], "weight")
    assert type(new["net"][0]) is torch.nn.Linear and torch.equal(new["net"](new["x"]), before)


def test_a_subclass_of_parameter_keeps_its_class_attributes_and_hooks(moved_twice):
    new = moved_twice(run(MAKE.format("layers()") + "p = NoDecay(2, 'a'); p.register_hook(lambda g: 3 * g);"))
    new["p"].sum().backward()
    assert (type(new["p"]), new["p"].group, new["p"].grad.tolist()) == (new["NoDecay"], "a", [3, 3])


def test_a_lazy_module_takes_its_shape_afterwards(moved_twice):
    old = run(
        MAKE.format("nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).double()") + "x = x.double()"
    )
    new = moved_twice(old)
    assert [new["step"]() for _ in range(2)] == [old["step"]() for _ in range(2)]
    assert type(new["net"][0]) is torch.nn.Linear and new["net"][0].weight.dtype == torch.float64


@with_torchscript
def test_a_scripted_function_keeps_its_defaults_and_can_be_called_by_scripted_code(moved_twice):
    source = """
from typing import List, Optional
@torch.jit.script
def bend(x: torch.Tensor) -> torch.Tensor: return x * torch.sigmoid(x)
@torch.jit.script
def scaled(x: torch.Tensor, by: float = 2.0, more: Optional[List[int]] = None):
    return bend(x) * by, 0 if more is None else len(more)
traced = torch.jit.trace(lambda x: x + torch.arange(3), torch.ones(3))
def results(x): return repr([bend(x=x), scaled(x), scaled(x, more=[1], by=3.0), traced(x)])
"""
    old = run(source)
    new = moved_twice(old)
    assert new["results"](torch.ones(3)) == old["results"](torch.ones(3))
    run("@torch.jit.script\ndef outer(x: torch.Tensor): return scaled(bend(x))[0]", new)
    new = moved_twice(new)
    assert torch.equal(new["outer"](torch.ones(1)), old["scaled"](old["bend"](torch.ones(1)))[0])


@with_torchscript
def test_a_scripted_module_shares_its_weights_with_its_original_and_stores_them_once(moved_twice, tmp_path):
    source = "plain = torch.nn.Linear(512, 512); net = torch.jit.script(plain); net.note = 'kept'"
    new = moved_twice(run(source))
    assert new["net"].weight is new["plain"].weight and (new["net"].note, new["net"].in_features) == (
        "kept",
        512,
    )
    assert not (tmp_path / "s").exists() or folders.read(tmp_path / "s").size < 1.3 * 4 * 512**2


QUANTIZE = """
from torch import nn
from torch.ao import quantization as q
torch.manual_seed(0); x = torch.randn(2, 3, 4, 4)
net = nn.Sequential(q.QuantStub(), nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 32), q.DeQuantStub())
"""
STATIC = "net.qconfig = q.get_default_qconfig(); q.fuse_modules(net.eval(), ['1', '2'], inplace=True); net = q.prepare(net); net(x); net = q.convert(net)"
TORCHAO = "import torchao.quantization as ao; ao.quantize_(net, ao.{}())"
with_torchao = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao"),
]


@pytest.mark.parametrize(
    "source",
    [
        "net = q.quantize_dynamic(net)",
        STATIC,
        "net.qconfig = q.get_default_qat_qconfig(); net = q.prepare_qat(net); net(x);",
        pytest.param(TORCHAO.format("Int8WeightOnlyConfig"), marks=with_torchao),
        pytest.param(TORCHAO.format("Int8DynamicActivationInt8WeightConfig"), marks=with_torchao),
    ],
)
def test_a_quantized_model_gives_the_same_results(moved_twice, source):
    old = run(QUANTIZE + source)
    new = moved_twice(old)
    assert torch.equal(new["net"](new["x"]), old["net"](old["x"]))
    assert repr(new["net"].state_dict()) == repr(old["net"].state_dict())


SWITCHES = """
import json, sys, torch
from ezpz_nb.compat import switches
from ezpz_nb.snapshot import process
def state(): return switches.read_all(), torch.empty(0).device.type
first, untouched = json.dumps(process.get_settings()), state()
b = torch.backends
b.cudnn.benchmark = True; b.cuda.enable_flash_sdp(False); b.cuda.matmul.allow_fp16_reduced_precision_reduction = False
exec(sys.argv[1]); torch.set_default_device("meta")
second, changed = json.dumps(process.get_settings()), state()
found = []
for settings in (first, second, first):
    process.set_settings(json.loads(settings)); found.append(state())
print(json.dumps([found, untouched, changed]))
"""


@pytest.mark.parametrize(
    "change",
    [
        "torch.set_float32_matmul_precision('medium'); b.cudnn.allow_tf32 = False",
        pytest.param(
            "b.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'; b.mkldnn.matmul.fp32_precision = 'bf16'",
            marks=pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9"),
        ),
    ],
)
def test_switches_are_set_and_set_back(change):
    done = subprocess.run(
        [sys.executable, "-c", SWITCHES, change], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    found, untouched, changed = json.loads(done.stdout)
    assert found == [untouched, changed, untouched] and changed != untouched
