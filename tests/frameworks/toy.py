"""Two wrappers that ezpz_nb has never heard of. This one file is all that it takes to support them."""

import torch
import torch.distributed as dist
from torch import nn

from ezpz_nb import frameworks
from ezpz_nb.state.shards import Shard
from tests.frameworks.kinds import Plain


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, own, shape, start):
        context.place = slice(start, start + len(own))
        whole = torch.zeros(shape.numel())
        whole[context.place] = own
        dist.all_reduce(whole)
        return whole.view(shape)

    @staticmethod
    def backward(context, gradient):
        total = gradient.flatten().clone()
        dist.all_reduce(total)
        return total[context.place] / dist.get_world_size(), None, None


class Sliced(nn.Module):
    """Leaves each rank a slice of every parameter. Like real wrappers, it breaks if a forward pass fails."""

    def __init__(self, inside):
        super().__init__()
        self.inside, self.is_busy, self.wholes = inside, False, {}
        for path, parameter in list(inside.named_parameters()):
            count, rank, size = parameter.numel(), dist.get_rank(), dist.get_world_size()
            start, end = count * rank // size, count * (rank + 1) // size
            setattr(*self.place_of(path), nn.Parameter(parameter.detach().flatten()[start:end].clone()))
            self.wholes[path] = (parameter.shape, start)

    def place_of(self, path):
        module, _, name = path.rpartition(".")
        return self.inside.get_submodule(module), name

    def forward(self, x):
        assert not self.is_busy, "the last forward pass never ended"
        self.is_busy = True
        gathered = {
            path: Gather.apply(own, *self.wholes[path]) for path, own in self.inside.named_parameters()
        }
        output = torch.func.functional_call(self.inside, gathered, (x,))
        self.is_busy = False
        return output


@frameworks.register
class SlicedAdapter(frameworks.ModelAdapter):
    package, class_name, inner_name = __name__, "Sliced", "inside"
    shards_parameters = True

    def flat_parameters(self):
        ranks = tuple(sorted(self.ranks()))
        for path, own in self.item.inside.named_parameters():
            shape, start = self.item.wholes[path]
            shard = Shard(own.detach(), tuple(shape), (start,), "Toy slice", True, ranks, is_split=True)
            yield frameworks.FlatParameter(shard, [self.item.place_of(path)], own)

    def is_mid_iteration(self):
        return self.item.is_busy

    def reset(self):
        self.item.is_busy = False
        return True


class Copied(nn.Module):
    """Every rank has the whole model, and averages each gradient."""

    def __init__(self, inside):
        super().__init__()
        self.inside = inside

    def forward(self, x):
        averaged = {path: Average.apply(each) for path, each in self.inside.named_parameters()}
        return torch.func.functional_call(self.inside, averaged, (x,))


class Average(torch.autograd.Function):
    @staticmethod
    def forward(context, parameter):
        return parameter.clone()

    @staticmethod
    def backward(context, gradient):
        total = gradient.clone()
        dist.all_reduce(total)
        return total / dist.get_world_size()


@frameworks.register
class CopiedAdapter(frameworks.ReplicaAdapter):
    package, class_name, inner_name = __name__, "Copied", "inside"


class SlicedToy(Plain):
    def wrap(self, model):
        return Sliced(model)


class CopiedToy(Plain):
    def wrap(self, model):
        return Copied(model)
