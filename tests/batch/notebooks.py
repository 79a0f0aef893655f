"""Notebooks to submit, and what their output says."""

import re

import nbformat

TRAINING = [
    "%load_ext ezpz_nb\n%ezpz_cluster start -n 1 --seed 0",
    ("%%distributed\nlr = 0.1\nsteps = 300\npace = 0.0  # seconds a step, in the first job", "parameters"),
    "step = 0\n%ezpz_push step",
    """%%distributed
import os, time
from torch import nn
first_job = os.environ["SLURM_JOB_ID"]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
print("built on", world_size, "ranks in job", first_job)""",
    "%ezpz_pull step as first_step",
    """%%distributed
while step < steps:
    x = torch.randn(16, 4) + rank
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    ezpz.log(step=step, loss=loss)
    time.sleep(pace * (os.environ["SLURM_JOB_ID"] == first_job))""",
    """%ezpz_pull [each.tolist() for each in model.parameters()] as weights
table = %ezpz_metrics
print((first_step, sorted(set(table["step"].tolist())), weights))""",
]


def write(path, cells):
    """A cell is its source, or its source and its tags."""
    parts = [(cell,) if isinstance(cell, str) else cell for cell in cells]
    code = [nbformat.v4.new_code_cell(source, metadata={"tags": tags}) for source, *tags in parts]
    nbformat.write(nbformat.v4.new_notebook(cells=code), path)
    return path


class Output:
    """Index it by a cell's place in the notebook that was run."""

    def __init__(self, path):
        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        self.heading = re.sub(r"\\(.)", r"\1", notebook.cells[0].source)
        self.cells = notebook.cells[1:]

    def __getitem__(self, index):
        return "".join(map(_text, self.cells[index].outputs))

    def charts(self, index):
        pages = (each.get("data", {}).get("text/html", "") for each in self.cells[index].outputs)
        return [page for page in pages if 'src="data:image/svg+xml' in page]


def _text(output):
    if output.output_type == "stream":
        return output.text
    return "\n".join(output.get("traceback") or [output.data.get("text/plain", "")]) + "\n"
