"""Pure functions from data to a chart, a table or text."""
