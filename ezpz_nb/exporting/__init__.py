"""`ezpz-nb export`: turns a notebook into a script, which runs with the help of `ezpz_nb.exported`."""
