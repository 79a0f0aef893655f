"""Running a cell on a rank: its shell, output, prompts and errors."""
