"""The examples' two models."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

_LARGEST_FEATURE_MAP = 7


def mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Module:
    sizes = [inputs, *hidden]
    layers = [nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in zip(sizes, hidden)]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], outputs))


def cnn(shape: Sequence[int], classes: int, conv1: int, conv2: int, hidden: int) -> nn.Module:
    """Two convolutions and two linear layers, for images of any size and number of channels."""
    channels, *sides = shape
    pooled = [math.ceil(side / 4) for side in sides]  # each convolution block halves the sides
    height, width = (min(side, _LARGEST_FEATURE_MAP) for side in pooled)
    shrink = [] if [height, width] == pooled else [nn.AdaptiveAvgPool2d((height, width))]
    return nn.Sequential(
        _convolution(channels, conv1),
        _convolution(conv1, conv2),
        *shrink,
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Sequential(nn.Linear(conv2 * height * width, hidden), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(hidden, classes),
    )


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())
