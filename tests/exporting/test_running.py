"""An exported script does on real ranks what its notebook does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HELPER = """
import argparse, torch.distributed as dist
parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int)
dist.init_process_group()
from_script = (parser.parse_args().size, __name__)
dist.destroy_process_group()
"""
# Each cell would give another result if the kernel's code ran on the ranks, or shared a process with one.
CELLS = [
    ("lr = 0.1\nseed = 3\nwidth = 4\ndepth = width // 2\nname = 'run'", "parameters"),
    "%load_ext ezpz_nb\n%matplotlib inline\n%ezpz_cluster start -n 2 --seed {seed}",
    f"%%writefile helper.py\n{HELPER}",
    """import json, os, random, dataclasses, torch
torch.set_default_dtype(torch.float64)
torch.manual_seed(7)
rank, model = "the kernel's", "the kernel's"
secret = random.random()
with open("appended.txt", "a") as file:
    file.write("once")
os.environ["FROM_THE_KERNEL"] = str(secret)
@dataclasses.dataclass
class Config:
    lr: float
    sizes: list
def whose():
    return rank
config, data = Config(lr, [width, depth]), torch.randn(8, width).float()
%ezpz_push config data whose secret
config.sizes.append("only in the kernel")""",
    '''# A comment may stand above the magic.
%%distributed
%%time
import os, sys
from torch.distributed.fsdp import fully_shard
dist.init_process_group()
text = """two
  lines"""
seen = {"draw": torch.rand(1).item(), "whose": whose(), "sizes": config.sizes, "text": text}
seen["secrets"] = len({*ezpz.all_gather(secret), float(os.environ["FROM_THE_KERNEL"])})
model = fully_shard(torch.nn.Linear(config.sizes[0], 3))
optimizer = torch.optim.SGD(model.parameters(), config.lr)
for step in range(3):
    %time loss = model(data[rank::2]).square().mean()
    loss.backward()
    optimizer.step()
    ezpz.log(step=step, loss=loss)
dist.destroy_process_group()''',
    "%%distributed --ranks 1\nimport time\ntime.sleep(0.3)\n!echo {rank} $step > written.txt",
    """%%distributed
seen["written"] = !cat written.txt
size = 5
%run helper.py --size $size
seen["from script"] = from_script
sys.exit(0)
seen["after exit"] = True""",
    "%ezpz_auto on",
    """class Squares:
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return (index + size) ** 2
if rank == 0:
    seen["batch"] = next(iter(torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context="spawn"))).tolist()
%ezpz_pull seen --all""",
    """%%local
result = {"before": [rank, model], "name": name, "seen": seen, "appended": open("appended.txt").read()}
%ezpz_pull model
%ezpz_pull model.weight.sum().full_tensor().item() + rank as total --rank 1
table = %ezpz_metrics --per-rank
result.update(weights=model.weight.tolist(), total=total, losses=table["loss"].tolist())
with open("result.json", "w") as file:
    json.dump(result, file)""",
    "%ezpz_auto off\n%ezpz_cluster stop",
]


def run(*words):
    return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, timeout=100)


def take_result():
    result = json.loads(Path("result.json").read_text())
    for name in ("result.json", "appended.txt", "written.txt", "helper.py"):
        Path(name).unlink()
    return result


@pytest.mark.examples
@pytest.mark.timeout(240)
def test_the_script_gives_the_notebooks_results(export, new_kernel):
    kernel = new_kernel()
    kernel.run("lr = 0.5\nseed = 4\nwidth = 6\ndepth = width // 2\nname = '1e3'")
    for cell in CELLS[1:]:
        kernel.run(cell)
    expected = take_result()
    assert expected["seen"][0]["batch"] == [25, 36] and expected["seen"][1]["secrets"] == 1
    assert export(CELLS) == (0, "")
    done = run(
        "ezpz_nb",
        "launch",
        "-n",
        "2",
        "train.py",
        *["--lr", "0.5", "--seed", "4", "--width=6", "--name", "1e3"],
    )
    assert done.returncode == 0, done.stderr
    assert take_result() == expected


def test_constants_need_no_kernel_and_torchrun_starts_the_script(export):
    cells = [
        ("batch_size = 2\namp = False", "parameters"),
        "%load_ext ezpz_nb\n%env EARLY=yes\n%ezpz_cluster start -n 3 --seed 1\n%ezpz_push batch_size amp",
        "%%distributed\nimport os\nvalues = ezpz.all_gather((rank + local_rank + batch_size, world_size, device.type))",
        "%%distributed --ranks 0\nvalues, amp, os.environ['EARLY'], torch.initial_seed(), dist.get_rank()",
    ]
    assert export(cells) == (0, "")
    assert "kernel" not in Path("train.py").read_text()
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = run(*torchrun, "train.py", "--batch-size", "8", "--amp")
    assert done.stdout == "([(8, 2, 'cpu'), (10, 2, 'cpu')], True, 'yes', 1, 0)\n", done.stderr
    assert "The notebook has 3 rank(s) and this run has 2" in done.stderr
    assert done.returncode == 0


def test_an_error_in_the_kernels_code_ends_the_script(export):
    cells = [
        "import os\nos.environ['OMP_NUM_THREADS'] = str(7)",
        "%ezpz_cluster start",
        "%%distributed\nprint('trained')",
    ]
    assert export(cells) == (0, "")
    done = run("ezpz_nb", "launch", "-n", "2", "train.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "sets OMP_NUM_THREADS before it starts the ranks" in done.stderr
    assert "in_kernel() exited with code 1" in done.stderr
    assert done.stderr.count("Traceback") == 1
