"""The ranks' output on its way to a cell: split into lines, merged and capped."""
