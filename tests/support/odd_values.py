"""Variables that break code which expects ordinary ones."""

SOURCE = """
import pickle, sys, threading, warnings, weakref
import numpy as np
from torch import nn
warnings.simplefilter("ignore")
class Hostile:
    def __getattribute__(self, name): raise RuntimeError("do not touch")
class Exiting:
    def __reduce__(self): sys.exit(3)
class Meta(type):
    def __eq__(cls, other): return cls is other  # which makes its classes unhashable
class Unbuilt(nn.Module):
    def __init__(self): pass
class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__): raise RuntimeError("do not touch")
nested = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)])
jagged = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)], layout=getattr(torch, "jagged", None))
in_a_dict = {"batch": nested, "plain": torch.ones(2)}
lazy, unbuilt, refusing = nn.LazyLinear(3), Unbuilt(), torch.ones(2).as_subclass(Refusing)
blank_ddp = object.__new__(nn.parallel.DistributedDataParallel)
blank_optimizer = object.__new__(torch.optim.SGD)
sparse, mkl = torch.eye(3).to_sparse_csr(), torch.ones(2, 2).to_mkldnn()
quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
meta_storage = torch.empty(3, device="meta").untyped_storage()
scripted = torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
strided_buffer = pickle.PickleBuffer(np.ones((4, 4))[::2, ::2])
hostile, exiting, dead_proxy = Hostile(), Exiting(), weakref.proxy(Exiting())
Touchy = Meta("Touchy", (), {}); touchy = Touchy()
huge = 10**5_000
deep = []
for _ in range(5_000): deep = [deep]
globals()[7] = "a name that is no text"
ordinary = torch.arange(3)
"""
