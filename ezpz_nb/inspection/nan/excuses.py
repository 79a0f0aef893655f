"""Recognises the infinities that training code computes on purpose."""

from __future__ import annotations

import itertools
import re
import sys
import traceback
from typing import Any

import torch

from ezpz_nb.inspection.nan.findings import Finding
from ezpz_nb.inspection.nan.ranges import Range

_MASKED = -1e9  # a score so low was put there to stand for -inf
_SCALER_FILE = re.compile(r"scaler\.py$|[\\/]fp16[\\/]")  # torch's, FSDP's and DeepSpeed's
_SCALING = frozenset({"scale", "apply_scale", "scale_loss", "backward"})
_FRAMES = 10  # from here to the code that has called the operator


def is_scaling_loss() -> bool:
    """Whether a loss scaler has called the present multiplication."""
    codes = (frame.f_code for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES))
    return any(code.co_name in _SCALING and _SCALER_FILE.search(code.co_filename) for code in codes)


def is_meant(finding: Finding, first: Any = None, *_: Any) -> bool:
    """For infinities that an operator has made of finite tensors. Its arguments follow."""
    if any(each in ("inf", "-inf") for _, each in finding.inputs):
        return True
    if finding.operator == "ctc_loss":  # zero_infinity is applied afterwards
        return True
    if finding.result.above:
        return False
    if finding.operator == "log":  # of a mask, and not of probabilities that have underflowed
        return not first.requires_grad and first.unique().tolist() == [0, 1]
    floor = torch.finfo(torch.float16).min if finding.result.form.startswith("float16") else _MASKED
    return any(isinstance(each, Range) and each.low <= floor for _, each in finding.inputs)
