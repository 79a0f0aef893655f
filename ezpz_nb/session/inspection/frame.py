"""The DataFrame that %ezpz_whos returns. It is a module of its own, since pandas is slow to import."""

from __future__ import annotations

import pandas as pd

from ezpz_nb.views import variables

_COLUMNS = ["name", "type", "shape", "device", "bytes", "across_ranks", "value", "note"]


def _frame_of(listing: variables.Listing) -> pd.DataFrame:
    rows = [{**vars(each), "value": each.values or each.value} for each in listing.variables]
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=object).astype({"bytes": "Int64"})


class VariableTable(pd.DataFrame):
    """Shows itself as a report until it is changed. What is derived from it is a plain DataFrame."""

    _metadata = ["listing"]
    listing: variables.Listing

    @classmethod
    def of(cls, listing: variables.Listing) -> VariableTable:
        table = cls(_frame_of(listing))
        table.listing = listing
        return table

    def __repr__(self) -> str:
        return variables.as_text(self.listing) if self._is_unchanged() else super().__repr__()

    def _repr_html_(self) -> str | None:
        return variables.as_html(self.listing) if self._is_unchanged() else super()._repr_html_()

    def _is_unchanged(self) -> bool:
        return _frame_of(self.listing).equals(self)
