"""%ezpz_whos and %ezpz_inspect: asks the ranks for summaries, and compares them."""
