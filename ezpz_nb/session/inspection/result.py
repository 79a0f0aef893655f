"""What %ezpz_inspect returns."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from ezpz_nb.views.model_html import as_html
from ezpz_nb.views.models import Model

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "name shape dtype placement norm grad_norm not_finite bytes grad_not_finite across_ranks note"
_TYPES = {"norm": float, "grad_norm": float, "not_finite": "Int64", "grad_not_finite": "Int64"}


class Inspection:
    """A model, optimizer, state dict or tensor across the ranks. A notebook shows it as a tree."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each tensor. Shapes, norms, counts and bytes are those of the whole."""
        import pandas as pd

        rows = []
        for tensor in self._model.tensors:
            notes = [*tensor.problems, tensor.note] if tensor.note else tensor.problems
            rows.append({**vars(tensor), "note": "; ".join(notes)})
        return pd.DataFrame(rows, columns=_COLUMNS.split()).astype(_TYPES)

    @cached_property
    def memory(self) -> pd.DataFrame:
        """One row for each rank, in bytes."""
        import pandas as pd

        return pd.DataFrame([{"rank": rank, **each} for rank, each in self._model.memory_by_rank.items()])

    def __repr__(self) -> str:
        return self._model.as_text()

    def _repr_html_(self) -> str:
        return as_html(self._model)
