"""A model across the ranks: its tree of modules, its problems and its memory, and their text form."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

from ezpz_nb.protocol.inspection import Memory, joint_norm
from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.views.regions import Block, format_shape
from ezpz_nb.views.text import format_bytes, format_count, format_number, join_nonempty, plain, text_table

_MEMORY_ROWS = 16
_UNFOLDED_WITH_PROBLEMS = 2  # how many repeated blocks are shown outside their fold for having problems
_TEXT_ROWS = 150


@dataclass(frozen=True)
class Tensor:
    """One tensor over all ranks. A figure is None if it is not known for the whole."""

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: str
    placement: str
    norm: float | None
    grad_norm: float | None
    not_finite: int | None
    grad_not_finite: int | None
    bytes: int
    across_ranks: str
    problems: list[str]
    note: str
    extent: tuple[int, ...]  # the shape that the blocks index: `shape`, or its flattened form
    holders: dict[Block, list[int]]  # the ranks that hold each block


_Entry = tuple[list[str], Tensor]  # the parts of a tensor's dotted name that are still to be followed


@dataclass
class Node:
    """A module, a fold or, with `tensor`, a leaf. A fold hides modules that repeat the one before it."""

    name: str
    kind: str = ""
    tensor: Tensor | None = None
    children: list[Node] = field(default_factory=list)
    is_fold: bool = False

    @cached_property
    def tensors(self) -> list[Tensor]:
        if self.tensor:
            return [self.tensor]
        return [tensor for child in self.children for tensor in child.tensors]

    @cached_property
    def problem_count(self) -> int:
        """How many of its tensors have problems."""
        return sum(1 for tensor in self.tensors if tensor.problems)

    @cached_property
    def structure(self) -> int:
        """A hash that is equal for nodes that differ only in their own name and their tensors' values."""
        layout = None
        if self.tensor:
            layout = (self.tensor.shape, self.tensor.dtype, self.tensor.placement)
        children = tuple((child.name, child.structure) for child in self.children)
        return hash((self.kind, layout, children))

    def figures(self) -> tuple[str, str, str]:
        """Its shape or its count of values, its norm, and its gradient's norm."""
        counted = [each for each in self.tensors if each.role != "buffer"] or self.tensors
        if self.tensor:
            size = format_shape(self.tensor.shape)
        else:
            size = format_count(sum(math.prod(each.shape) for each in counted))
            if any(each.role == "state" for each in counted):  # one norm over mixed state means nothing
                return size, "", ""
        with_gradient = [each for each in counted if each.grad_not_finite is not None]
        norm = _format_joint_norm([each.norm for each in counted])
        grad_norm = _format_joint_norm([each.grad_norm for each in with_gradient])
        return size, norm, grad_norm


def _format_joint_norm(norms: Sequence[Any]) -> str:
    if not norms or None in norms:
        return ""
    return format_number(joint_norm(norms))


def _build_nodes(prefix: str, entries: list[_Entry], modules: Mapping[str, str]) -> list[Node]:
    """The children of the module whose dotted path is `prefix`. `modules` has each path's class name."""
    # Tensors under the same submodule form a group, and a tensor of this very module is alone in its own.
    groups: dict[object, list[_Entry]] = {}
    for path, tensor in entries:
        group_key = path[0] if len(path) > 1 else id(tensor)
        groups.setdefault(group_key, []).append((path, tensor))
    nodes = []
    for group in groups.values():
        first_path, first_tensor = group[0]
        name = first_path[0]
        if len(first_path) == 1:
            nodes.append(Node(name, tensor=first_tensor))
        else:
            inside = [(path[1:], tensor) for path, tensor in group]
            children = _build_nodes(f"{prefix}{name}.", inside, modules)
            nodes.append(Node(name, modules.get(prefix + name, ""), children=children))
    shown: list[Node] = []
    for _, repeats in groupby(nodes, _repeat_key):
        shown += _fold_repeats(list(repeats))
    return shown


def _repeat_key(node: Node) -> object:
    """Equal for numbered nodes with the same structure, such as a transformer's layers."""
    if re.search(r"\d$", node.name):
        return node.name.rstrip("0123456789"), node.structure
    return id(node)


def _fold_repeats(repeats: list[Node]) -> Iterator[Node]:
    """Show the first node and a few that have more problems than it, and fold the rest."""
    first, *rest = repeats
    if len(rest) == 1 and len(first.tensors) < 3:  # a fold would save next to nothing
        unfolded = rest
    else:
        worse = [node for node in rest if node.problem_count > first.problem_count]
        unfolded = worse[:_UNFOLDED_WITH_PROBLEMS]
    unfolded_ids = {id(node) for node in unfolded}
    yield from _flattened(first)
    for is_unfolded, group in groupby(rest, lambda node: id(node) in unfolded_ids):
        nodes = list(group)
        rows = [row for node in nodes for row in _flattened(node)]
        if is_unfolded:
            yield from rows
        else:
            name = nodes[0].name if len(nodes) == 1 else f"{nodes[0].name} … {nodes[-1].name}"
            yield Node(name, f"{len(nodes)} more like {first.name}", children=rows, is_fold=True)


def _flattened(node: Node) -> list[Node]:
    """A module with nothing but a few tensors needs no line of its own."""
    has_only_own_tensors = all(each.tensor and "." not in each.name for each in node.children)
    if node.tensor or len(node.children) > 4 or not has_only_own_tensors:
        return [node]
    return [Node(f"{node.name}.{each.name}", each.kind or node.kind, each.tensor) for each in node.children]


@dataclass(frozen=True)
class Model:
    """What `%ezpz_inspect` found of a model, an optimizer, a state dict or a tensor."""

    expression: str
    type: str
    tensors: list[Tensor]
    modules: dict[str, str]
    memory_by_rank: dict[int, Memory]
    is_state_sharded: bool  # whether the optimizer's state is sharded already
    notes: list[str]

    @cached_property
    def tree(self) -> Node:
        # A name with thousands of dots would be deeper than Python's stack.
        entries = [(each.name.split(".", 24), each) for each in self.tensors]
        if len(entries) == 1 and self.tensors[0].name == self.expression:
            entries = [([self.expression], self.tensors[0])]
        return Node(self.expression, self.type, children=_build_nodes("", entries, self.modules))

    def summary(self) -> str:
        count = len(self.tensors)
        if count == 0:
            return "no tensors yet"
        size, norm, grad_norm = self.tree.figures()
        noun = "parameters" if any(each.role == "parameter" for each in self.tensors) else "values"
        tensors = "1 tensor" if count == 1 else f"{count:,} tensors"
        parts = [f"{size} {noun} in {tensors}", format_bytes(sum(each.bytes for each in self.tensors))]
        if norm:
            parts.append(f"norm {norm}")
        if grad_norm:
            parts.append(f"gradient norm {grad_norm}")
        return " · ".join(parts)

    def findings(self) -> list[str]:
        """What is wrong, in a line for each kind."""
        differing = [each for each in self.tensors if each.across_ranks == "differs"]
        kinds = {
            "Values that are not finite": [each for each in self.tensors if each.not_finite],
            "Gradients that are not finite": [each for each in self.tensors if each.grad_not_finite],
            "Replicas differ": [each for each in differing if each.role != "buffer"],
            "Buffers differ": [each for each in differing if each.role == "buffer"],
            "Parts are missing": [each for each in self.tensors if "missing" in "".join(each.problems)],
        }
        lines = []
        for kind, found in kinds.items():
            if found:
                more = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
                lines.append(f"{kind} in {plain(found[0].name, 80)}{more}.")
        return lines

    def memory_rows(self) -> list[tuple[list[int], Memory]]:
        """A row for each rank. With many ranks, a row stands for several, and has the largest's memory."""
        ranks = list(self.memory_by_rank)
        ranks_per_row = math.ceil(len(ranks) / _MEMORY_ROWS)
        rows = []
        for start in range(0, len(ranks), ranks_per_row):
            group = ranks[start : start + ranks_per_row]
            largest = max((self.memory_by_rank[rank] for rank in group), key=_total_memory)
            rows.append((group, largest))
        return rows

    def memory_table(self) -> list[list[str]]:
        rows = self.memory_rows()
        kinds = ["parameters", "gradients", "optimizer", "rest"]
        if any(memory["offloaded"] for _, memory in rows):
            kinds.append("offloaded")
        table = [["rank", *kinds]]
        for ranks, memory in rows:
            sizes = [format_bytes(memory[kind]) for kind in kinds]  # type: ignore[literal-required]
            table.append([format_ranks(ranks, 2), *sizes])
        return table

    def sharding_hint(self) -> str:
        """What sharding would save, if every rank holds a whole copy."""
        world_size = len(self.memory_by_rank)
        if world_size < 2 or not any(each.role == "parameter" for each in self.tensors):
            return ""
        if not all(_is_replicated(each, world_size) for each in self.tensors if each.role != "buffer"):
            return ""
        largest = max(self.memory_by_rank.values(), key=_total_memory)
        now = _total_memory(largest) - largest["rest"]
        if not now:
            return ""
        state = largest["optimizer"]
        whole_state = state * world_size if self.is_state_sharded else state
        sharded = (now - state + whole_state) / world_size
        return (
            f"Sharded over {world_size} ranks, these would take about {format_bytes(sharded)} on each, "
            f"in place of {format_bytes(now)}."
        )

    def as_text(self) -> str:
        title = f"{plain(self.expression, 80)}: {plain(self.type, 120)} · {self.summary()}"
        notes = [plain(note, 400) for note in self.notes]
        sections = [
            [title, *self.findings()],
            self._tree_lines() if self.tensors else [],
            [text_table(self.memory_table()), self.sharding_hint(), *notes],
        ]
        return join_nonempty("\n\n", [join_nonempty("\n", lines) for lines in sections])

    def _tree_lines(self) -> list[str]:
        rows = [("name", "shape", "placement", "norm", "grad norm")]
        remarks = [""]
        for depth, node in _walk(self.tree):
            label = "  " * depth + plain(node.name, 60)
            placement = ""
            note = ""
            if node.tensor:
                placement = plain(node.tensor.placement, 60)
                note = node.tensor.note
            elif node.kind:
                label += f" ({plain(node.kind, 40)})"
            size, norm, grad_norm = node.figures()
            rows.append((label, size, placement, norm, grad_norm))
            remarks.append(join_nonempty("; ", [*remarks_on(node), note]))
        table = text_table(rows[:_TEXT_ROWS], left=3).splitlines()
        width = max(map(len, table))
        lines = [f"{line:{width}}  {plain(remark, 200)}".rstrip() for line, remark in zip(table, remarks)]
        if len(rows) > _TEXT_ROWS:
            lines.append(f"{len(rows) - _TEXT_ROWS:,} more rows are in .table.")
        return lines


def remarks_on(node: Node) -> list[str]:
    if node.tensor:
        return node.tensor.problems
    if node.is_fold and node.problem_count:
        return [f"{node.problem_count:,} with problems"]
    return []


def _is_replicated(tensor: Tensor, world_size: int) -> bool:
    """Whether it is one block, which every rank holds."""
    return [len(ranks) for ranks in tensor.holders.values()] == [world_size]


def _total_memory(memory: Memory) -> int:
    return memory["parameters"] + memory["gradients"] + memory["optimizer"] + memory["rest"]


def _walk(node: Node, depth: int = 0) -> Iterator[tuple[int, Node]]:
    for child in node.children:
        yield depth, child
        if not child.is_fold:
            yield from _walk(child, depth + 1)
