"""Watches the training in a cell: records its updates for the chart, and measures signs of trouble."""
