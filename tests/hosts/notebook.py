"""What the tests do in a notebook, wherever its ranks run."""

from contextlib import contextmanager

from tests.support.kernel import Kernel

TRAINING = """%%distributed
import os, socket
torch.manual_seed(0)
x, y = torch.randn(24, 3), torch.randn(24, 1)
alone, shared = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
shared.load_state_dict(alone.state_dict())
model = torch.nn.parallel.DistributedDataParallel(shared)

def train(module, part):
    for _ in range(5):
        module.zero_grad()
        torch.nn.functional.mse_loss(module(x[part]), y[part]).backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 0.1 * parameter.grad

before = alone.weight.detach().clone()
train(alone, slice(None))
train(model, slice(rank, None, world_size))
agrees = torch.allclose(alone.weight, shared.weight, atol=1e-6) and not torch.allclose(before, shared.weight)
seen = (socket.gethostname(), local_rank, os.environ["MASTER_ADDR"], agrees)
"""


@contextmanager
def kernel_on(lab, host, folder, *job, env=None):
    """Start a kernel on a host, under `job`. Its sockets are files, since no route leads there."""
    prefix = [*lab.prefix(host, folder), *job]
    kernel = Kernel(folder, env=env, prefix=prefix, transport="ipc", ip=str(lab.new_socket_path()))
    kernel.manager.kernel_spec.interrupt_mode = "message"  # a signal would reach salloc and srun too
    try:
        kernel.run("%load_ext ezpz_nb")
        yield kernel
    finally:
        kernel.close()


def train(kernel):
    """Return each rank's host, local rank, master address, and whether DDP agreed with one process."""
    kernel.run(TRAINING)
    kernel.run("%ezpz_pull seen --all")
    return kernel.value("seen")


def count_ranks(kernel):
    return kernel.run("%distributed print(ezpz.all_reduce(1))").text.split()[-1]


def assert_children_are_alone(kernel):
    child = "[sys.executable, '-c', 'from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1']"
    kernel.run(f"%distributed import subprocess, sys; subprocess.run({child}, check=True, timeout=30)")
