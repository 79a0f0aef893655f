"""The model of ezpz's smoke test."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from ezpz_nb.dist.options import whole_number


class SequentialLinearNet(nn.Module):
    """An MLP with a ReLU after each hidden layer. With no `sizes`, one linear layer."""

    def __init__(self, input_dim: int, output_dim: int, sizes: Sequence[int] | None = None) -> None:
        super().__init__()
        hidden = () if sizes is None else sizes
        widths = [whole_number(width, "A layer's width") for width in (input_dim, *hidden, output_dim)]
        layers: list[nn.Module] = []
        for inputs, outputs in zip(widths, widths[1:]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        layers.pop()  # the output layer has no ReLU
        # The list is flat, as in ezpz, so that ezpz's saved weights load.
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)
