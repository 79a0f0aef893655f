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

_MASKED_SCORE = -1e9  # an attention score this low stands for -inf
_SCALER_FILE = re.compile(r"scaler\.py$|[\\/]fp16[\\/]")  # torch's, FSDP's and DeepSpeed's
_SCALING_FUNCTIONS = frozenset({"scale", "apply_scale", "scale_loss", "backward"})
_FRAMES_TO_CALLER = 10  # enough to get from this module to the code that called the operator


def is_scaling_loss() -> bool:
    """Whether a loss scaler has called the current multiplication."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_CALLER):
        code = frame.f_code
        if code.co_name in _SCALING_FUNCTIONS and _SCALER_FILE.search(code.co_filename):
            return True
    return False


def is_starting_backward() -> bool:
    """Whether autograd has called the current operator, to make the gradient of the loss."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_CALLER)
    return any(frame.f_code.co_filename == torch.autograd.__file__ for frame, _ in frames)


def is_intended(finding: Finding, first: Any = None, *_: Any) -> bool:
    """Whether an operator made infinities from finite tensors on purpose. `first` is its first argument."""
    if any(each in ("inf", "-inf") for _, each in finding.inputs):
        return True
    if finding.operator == "ctc_loss":  # zero_infinity is applied afterwards
        return True
    if finding.result.posinf:
        return False
    if finding.operator == "log":  # intended for a mask, but not for probabilities that have underflowed
        return not first.requires_grad and first.unique().tolist() == [0, 1]
    floor = (
        torch.finfo(torch.float16).min if finding.result.description.startswith("float16") else _MASKED_SCORE
    )
    return any(isinstance(each, Range) and each.low <= floor for _, each in finding.inputs)
