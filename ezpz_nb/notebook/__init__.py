"""What needs IPython or a page: the magics, the side panel, and the choice of where a cell runs."""
