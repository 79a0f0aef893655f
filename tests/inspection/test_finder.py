"""Which values that are not finite are an alarm, and what is said of them. One process is enough for this."""

import contextlib
import math
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ezpz_nb.compat.abilities import torch_version
from ezpz_nb.engine.execution.nan_search import search
from ezpz_nb.inspection import reading
from ezpz_nb.inspection.nan import forward_frames
from ezpz_nb.inspection.nan.findings import NotFiniteError

pytestmark = pytest.mark.faults
INF = math.inf
needs_a_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="torch has none for CPUs")


def watched(work, **namespace):
    """Return what `work` returns, and the alarm."""
    results = [None]

    def execute():
        with contextlib.suppress(NotFiniteError):
            results.append(work())

    alarm = search(execute, namespace, lambda: False)
    return results[-1], str(alarm) if alarm else None


def found(work, **namespace):
    """Return the alarm of work that must not run to its end."""
    result, alarm = watched(work, **namespace)
    assert result is None
    return alarm


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def attend(mask_scores):
    q = torch.randn(2, 5, 8, requires_grad=True)
    (mask_scores(q @ q.mT).softmax(-1) @ q).sum().backward()
    return q.grad


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[0, 0, 0, -INF, -INF]] * 2)
    x, mask = torch.randn(2, 5, 8, requires_grad=True), nn.Transformer.generate_square_subsequent_mask(5)
    checkpoint(layer, x, mask, padding, use_reentrant=False).square().sum().backward()
    return x.grad


def scatter_into_fresh_memory():
    for _ in range(8):
        torch.from_numpy(np.full(4096, math.nan, "float32"))  # what malloc may hand out next
        buffer = torch.empty(4096).index_put_((torch.tensor([0]),), torch.ones(1))
    return buffer[:1]


def gradient(function, *values):
    x = leaf(*values)
    function(x).sum().backward()
    return x.grad


def ctc():
    scores = torch.randn(2, 1, 4, requires_grad=True)
    F.ctc_loss(scores.log_softmax(-1), torch.tensor([[1, 2, 3]]), [2], [3], zero_infinity=True).backward()
    return scores.grad


LOWEST = torch.finfo(torch.float32).min
EARLIER_MASK = torch.zeros(5, 5).masked_fill(causal(5), -INF)
EARLIER_GAPS = torch.tensor([1.0, math.nan])
LABELS = torch.tensor([[1.0, math.nan], [0.5, 2.0], [math.nan, 1.0], [0.0, 1.0]])


def fit(loss_of, batch_size=2):
    """Return the gradient of an epoch over labels that use NaN for a missing value."""
    net = nn.Linear(3, 2)
    data = torch.utils.data.TensorDataset(torch.ones(4, 3), LABELS)
    for x, y in torch.utils.data.DataLoader(data, batch_size, shuffle=True):
        loss_of(net(x), y.double().float(), y.isfinite()).backward()
    return net.weight.grad


def overwrite_gaps():
    copy = torch.zeros(4, 2).copy_(LABELS)
    copy[0] = 0
    copy[1, 0] = LABELS[0, 1]
    return copy.masked_fill_(copy.isnan(), 0)


def standardized(labels):
    return (labels - labels.nanmean()) / 2


def marked_lines():
    scaled = LABELS * 2  # ezpz: allow-nan
    gaps = torch.full(
        (1, 2),  # ezpz: allow-nan
        math.nan,
    )
    shifted = standardized(LABELS)  # ezpz: allow-nan
    return torch.cat([scaled, gaps, shifted]).nansum()


def marked_root(x):
    positive = x.relu()
    return positive.sqrt()  # ezpz: allow-nan


INTENDED = {
    "missing, replaced": lambda: fit(lambda out, y, known: ((out - y.nan_to_num()).square() * known).sum()),
    "missing, indexed": lambda: fit(lambda out, y, known: F.mse_loss(out[known], y[known])),
    "missing, in a residual": lambda: fit(lambda out, y, known: (out - y).abs()[known].sum(), 1),
    "missing, chosen": lambda: fit(lambda out, y, known: F.l1_loss(out, y.where(known, out.detach()))),
    "missing, moved": lambda: (
        F.pad(LABELS[torch.tensor([2, 0])].repeat(2, 1).flip(0).T.contiguous(), (1, 1)).half().nansum()
    ),
    "missing, overwritten": overwrite_gaps,
    "marked lines": marked_lines,
    "marked for its backward pass": lambda: gradient(marked_root, 0.0, 4.0),
    "masked_fill": lambda: attend(lambda s: s.masked_fill(causal(5), -INF)),
    "in place": lambda: attend(lambda s: s.masked_fill_(causal(5), -INF).mul_(2)),
    "where": lambda: attend(lambda s: torch.where(causal(5), torch.tensor(-INF), s)),
    "added": lambda: attend(lambda s: s + torch.full((5, 5), -INF).triu(1)),
    "from an earlier cell": lambda: attend(lambda s: s / 2 + EARLIER_MASK),
    "log of a mask": lambda: attend(lambda s: s + (~causal(5)).float().log()),
    "lowest twice": lambda: attend(lambda s: s + causal(5) * LOWEST + causal(5) * LOWEST),
    "lowest in half": lambda: attend(lambda s: s + (causal(5) * -1e9).half()),
    "transformer": transformer,
    "run again": lambda: attend(
        lambda s: checkpoint(torch.add, s, EARLIER_MASK, use_reentrant=False).log_softmax(-1)
    ),
    "run again, reentrant": lambda: attend(
        lambda s: checkpoint(torch.add, s, EARLIER_MASK, use_reentrant=True)
    ),
    "nearest neighbour": lambda: torch.cdist(*[torch.randn(4, 2)] * 2).fill_diagonal_(INF).min(1).values,
    "best so far": lambda: torch.minimum(torch.tensor(INF).clone(), torch.tensor(2.0)),
    "cleaned data": lambda: EARLIER_GAPS.view(2).nan_to_num() + EARLIER_GAPS[~EARLIER_GAPS.isnan()],
    "fresh memory": scatter_into_fresh_memory,
    "norm at zero": lambda: gradient(torch.linalg.vector_norm, 0.0, 0.0),
    "power of zero": lambda: gradient(lambda x: torch.zeros(1) ** x, 2.0),
    "large sum": lambda: torch.full((9,), 3e38) + 0,
    "ctc": ctc,
}


@pytest.mark.parametrize("work", INTENDED.values(), ids=INTENDED)
def test_what_is_intended_is_no_alarm_and_nothing_is_changed(work):
    torch.manual_seed(0)
    result, alarm = watched(work)
    torch.manual_seed(0)
    assert not alarm and result.isfinite().all() and torch.equal(result, work())


def poison():
    torch.ones(3)[1] = math.nan


def swallowed():
    with contextlib.suppress(Exception):
        torch.zeros(1).reciprocal()
    return "the cell went on"


def marked_and_used():
    scaled = LABELS * 2  # ezpz: allow-nan
    return scaled.sum(), "# ezpz: allow-nan"


def marked_and_stepped():
    weight = leaf(0.0)
    (weight * 0).sqrt().backward()  # ezpz: allow-nan
    torch.optim.SGD([weight], 0.1).step()


ALARMS = {
    "The NaN was first seen in an input of stack": lambda: fit(lambda out, y, _: F.mse_loss(out, y)),
    "pow gave NaN": lambda: fit(lambda out, y, known: (out - y).square()[known].sum()),
    "backward was given NaN as the loss": lambda: (leaf(1.0, 1.0) - LABELS)[0, 1].backward(),
    "to_copy gave NaN and inf": lambda: torch.tensor([math.nan, 7e4]).half(),
    "sub gave NaN": lambda: EARLIER_MASK - EARLIER_MASK,
    "masked_fill gave NaN": lambda: torch.ones(5, 5).masked_fill(causal(5), math.nan),
    "The NaN was first seen in an input of mul": marked_and_used,
    "add_ gave NaN": marked_and_stepped,
    "log gave -inf in the forward pass (1 of 2 values)": lambda: torch.tensor([0.0, 0.5]).log(),
    "log gave -inf in the forward pass (1 of 2": lambda: leaf(0.0, 200.0).softmax(0).log(),
    "exp gave inf": lambda: torch.tensor([100.0]).exp(),
    "input self: float32 2, from -4 to 1": lambda: torch.tensor([-4.0, 1.0]).sqrt_(),
    "to_copy gave inf": lambda: torch.tensor([7e4]).half(),
    "gave NaN in the forward pass (1 of 1": poison,
    "reciprocal gave inf": swallowed,
    "The infinity came from masked_fill": lambda: (
        torch.ones(2).masked_fill(torch.tensor(True), -INF).softmax(0)
    ),
    "mm gave inf": lambda: torch.tensor([[INF, 1.0]]) @ torch.ones(2, 2),
    "That input was not finite already": lambda: EARLIER_GAPS * 2,
    "mul gave inf in the backward pass": lambda: gradient(lambda x: x * torch.tensor([INF]), 1.0),
    "in the backward pass, for SqrtBackward0": lambda: gradient(torch.sqrt, 0.0),
}


@pytest.mark.parametrize("words", ALARMS)
def test_an_alarm_names_its_cause(words):
    assert words in found(ALARMS[words])


@pytest.mark.parametrize("x, phase", [(-1.0, "forward"), (0.0, "backward")])
def test_the_module_and_the_line_are_those_of_the_forward_pass(x, phase):
    model = nn.Sequential(
        nn.Identity(), nn.Sequential(nn.ReLU() if x == 0 else nn.Identity(), Root()), nn.Tanh()
    )
    text = found(lambda: model(leaf(x)).sum().backward(), inner=model[1], net=model)
    assert f"in the {phase} pass" in text and "module: net.1.1 (Root)" in text
    assert "in forward: return x.sqrt()" in text


def test_a_weight_that_was_not_finite_before_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data[0, 0] = math.nan
    text = found(lambda: model(torch.ones(1, 2)), model=model)
    assert "(model.1.weight): float32 2×2" in text and "1 NaN" in text and "module: model.1 (Linear)" in text


@pytest.mark.filterwarnings("ignore")
def test_lazy_and_nested_tensors_are_searched_and_do_not_hide_a_nan():
    model = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for layout in (torch.strided, *([torch.jagged] if torch_version() >= (2, 6) else [])):
        options = {} if layout is torch.strided else {"layout": layout}
        rows = torch.nested.nested_tensor([torch.zeros(1, 2), torch.ones(2, 2)], **options)
        text = found(lambda rows=rows: rows / rows, model=model, optimizer=optimizer, rows=rows)
        assert "div gave NaN in the forward pass (2 of 6" in text and "self (rows): float32 nested" in text

    def step():
        model[0](torch.ones(3)).sum().backward()
        optimizer.step()
        return model[0].weight.shape

    assert watched(step) == ((2, 3), None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_nan_inside_a_scripted_module_is_the_cells_error():
    model = torch.jit.script(Root())

    def execute():
        try:
            model(-torch.ones(2))
        except BaseException as error:
            return error

    error = search(execute, {"model": model}, lambda: False)
    assert type(error) is NotFiniteError and "sqrt gave NaN" in str(error) and "module: model" in str(error)


def test_the_locals_of_a_forward_pass_are_kept_as_they_were_within_a_limit(monkeypatch):
    monkeypatch.setattr(forward_frames, "_MOST_BYTES", 100_000)

    def forward(x):
        large = torch.ones(30_000)
        x = x - large[:2]
        x = x.sqrt()
        return x * 2

    def execute():
        with contextlib.suppress(NotFiniteError):
            forward(leaf(1.0, 5.0)).sum().backward()

    entry = search(execute, {}, lambda: False).forward_frame()
    (place,), kept = traceback.extract_tb(entry), entry.tb_frame.f_locals
    assert (place.name, place.line) == ("forward", "x = x.sqrt()") and kept["x"].tolist() == [0, 4]
    assert repr(kept["large"]) == "<a Tensor that was not kept>"


def test_compiled_code_is_searched_and_is_compiled_afterwards():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: x.log() + 1, backend=backend)
    assert found(lambda: compiled(-torch.ones(1))).startswith("log gave NaN")
    assert compiled(torch.ones(1)) == 1 and graphs


def scaled_steps(scaler, weight, loss_of, steps):
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(weight)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_([weight], 1.0)
        scaler.step(optimizer)
        scaler.update()
        torch.stack([norm, norm]).mean()  # as a logger does


@needs_a_scaler
def test_a_scalers_overflow_is_no_alarm():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=2.0**18), leaf(1.0)
    assert not found(lambda: scaled_steps(scaler, weight, lambda w: (w.half() * 2).float().sum(), 8))
    assert 1 < scaler.get_scale() < 2.0**16 and weight < 1


@needs_a_scaler
def test_a_scaler_excuses_neither_the_forward_pass_nor_what_no_scale_can_cure():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert found(lambda: scaled_steps(scaler, leaf(-1.0), torch.log, 1)).startswith("log gave NaN")
    assert "SqrtBackward0" in found(lambda: scaled_steps(scaler, leaf(0.0), torch.sqrt, 5))
    assert scaler.get_scale() == 1


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_float4_is_passed_by_since_it_has_no_nan_and_no_arithmetic():
    packed = torch.tensor([0x05, 0xE0], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    copy, alarm = watched(lambda: torch.empty_like(packed).copy_(packed))
    assert alarm is None and copy.view(torch.uint8).tolist() == [0x05, 0xE0]
    assert reading.measure(packed) == (reading.digest(copy), 5.0, 0)  # the norm of 3 and -4
