"""A model across the ranks: its tree, what is to be said of it, and all that as text."""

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
from ezpz_nb.views.text import format_bytes, format_count, format_number, plain, text_table

_MEMORY_ROWS = 16
_TROUBLED = 2  # repeated blocks with a problem that stand outside the fold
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
    extent: tuple[int, ...]  # in which the blocks lie
    holders: dict[Block, list[int]]


@dataclass
class Node:
    """A module, a run of like modules, or with `tensor` a leaf."""

    name: str
    kind: str = ""
    tensor: Tensor | None = None
    children: list[Node] = field(default_factory=list)
    is_fold: bool = False  # more blocks like the one above it

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [self.tensor] if self.tensor else [each for child in self.children for each in child.tensors]

    @cached_property
    def troubles(self) -> int:
        return sum(bool(each.problems) for each in self.tensors)

    @cached_property
    def structure(self) -> int:
        own = self.tensor and (self.tensor.shape, self.tensor.dtype, self.tensor.placement)
        return hash((self.kind, own, *((each.name, each.structure) for each in self.children)))

    def figures(self) -> tuple[str, str, str]:
        """Its size, its norm, and its gradient's."""
        counted = [each for each in self.tensors if each.role != "buffer"] or self.tensors
        size = format_count(sum(math.prod(each.shape) for each in counted))
        if not self.tensor and any(each.role == "state" for each in counted):  # of unlike things
            return size, "", ""
        trained = [each for each in counted if each.grad_not_finite is not None]
        norms = ([each.norm for each in counted], [each.grad_norm for each in trained])
        return format_shape(self.tensor.shape) if self.tensor else size, *map(_total, norms)  # type: ignore[return-value]


def _total(norms: Sequence[Any]) -> str:
    if not norms or None in norms:
        return ""
    return format_number(joint_norm(norms))


def _grow(path: str, entries: list[tuple[list[str], Tensor]], modules: Mapping[str, str]) -> list[Node]:
    below: dict[object, list[tuple[list[str], Tensor]]] = {}
    for words, tensor in entries:
        below.setdefault(words[0] if words[1:] else id(tensor), []).append((words, tensor))
    nodes = []
    for own in below.values():
        (name, *rest), first = own[0]
        inner = _grow(f"{path}{name}.", [(words[1:], each) for words, each in own], modules) if rest else []
        nodes.append(Node(name, modules.get(path + name, "") if rest else "", None if rest else first, inner))

    def likeness(node: Node) -> object:
        return (node.name.rstrip("0123456789"), node.structure) if re.search(r"\d$", node.name) else id(node)

    return [shown for _, run in groupby(nodes, likeness) for shown in _collapse(list(run))]


def _collapse(run: list[Node]) -> Iterator[Node]:
    """Show the first of like blocks and a few that have more problems than it, and fold the rest."""
    first, *rest = run
    troubled = {id(each) for each in [each for each in rest if each.troubles > first.troubles][:_TROUBLED]}
    yield from _flattened(first)
    for is_shown, stretch in groupby(
        rest, lambda each: id(each) in troubled or len(rest) == 1 and len(first.tensors) < 3
    ):
        nodes = list(stretch)
        inner = [shown for each in nodes for shown in _flattened(each)]
        if is_shown:
            yield from inner
        else:
            name = nodes[0].name if len(nodes) == 1 else f"{nodes[0].name} … {nodes[-1].name}"
            yield Node(name, f"{len(nodes)} more like {first.name}", None, inner, is_fold=True)


def _flattened(node: Node) -> list[Node]:
    """A module with nothing but a few tensors needs no line of its own."""
    if (
        node.tensor
        or len(node.children) > 4
        or not all(each.tensor and "." not in each.name for each in node.children)
    ):
        return [node]
    return [Node(f"{node.name}.{each.name}", each.kind or node.kind, each.tensor) for each in node.children]


@dataclass(frozen=True)
class Model:
    """Or an optimizer, a state dict or a tensor."""

    expression: str
    type: str
    tensors: list[Tensor]
    modules: dict[str, str]
    memory_by_rank: dict[int, Memory]
    is_state_sharded: bool  # the optimizer's is already
    notes: list[str]

    @cached_property
    def tree(self) -> Node:
        # A name with thousands of dots would be deeper than Python's stack.
        entries = [(each.name.split(".", 24), each) for each in self.tensors]
        if len(entries) == 1 and self.tensors[0].name == self.expression:
            entries = [([self.expression], self.tensors[0])]
        return Node(self.expression, self.type, None, _grow("", entries, self.modules))

    def summary(self) -> str:
        size, norm, gradient = self.tree.figures()
        noun = "parameters" if any(each.role == "parameter" for each in self.tensors) else "values"
        total, count = format_bytes(sum(each.bytes for each in self.tensors)), len(self.tensors)
        figures = [f"{size} {noun} in {count:,} tensor{'s' * (count != 1)}", total]
        figures += [f"norm {norm}"] * bool(norm) + [f"gradient norm {gradient}"] * bool(gradient)
        return " · ".join(figures) if count else "no tensors yet"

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
        return [
            f"{kind} in {plain(found[0].name, 80)}{f' and {len(found) - 1:,} more' * (len(found) > 1)}."
            for kind, found in kinds.items()
            if found
        ]

    def memory_rows(self) -> list[tuple[list[int], Memory]]:
        """One for each rank. In a large world one stands for several, with the largest of them."""
        ranks = list(self.memory_by_rank)
        step = -(-len(ranks) // _MEMORY_ROWS)
        groups = [ranks[start : start + step] for start in range(0, len(ranks), step)]
        return [(each, max((self.memory_by_rank[rank] for rank in each), key=_used)) for each in groups]

    def memory_table(self) -> list[list[str]]:
        rows = self.memory_rows()
        kinds = ["parameters", "gradients", "optimizer", "rest"] + ["offloaded"] * any(
            each["offloaded"] for _, each in rows
        )
        body = [[format_ranks(who, 2), *(format_bytes(each[kind]) for kind in kinds)] for who, each in rows]  # type: ignore[literal-required]
        return [["rank", *kinds], *body]

    def saving(self) -> str:
        """What sharding would save, if the ranks hold whole copies."""
        count = len(self.memory_by_rank)
        own = [each for each in self.tensors if each.role != "buffer"]
        if count < 2 or not own or not all([*map(len, each.holders.values())] == [count] for each in own):
            return ""
        most = max(self.memory_by_rank.values(), key=_used)
        state, now = most["optimizer"], _used(most) - most["rest"]
        if not any(each.role == "parameter" for each in own) or not now:
            return ""
        whole_state = state * count if self.is_state_sharded else state
        then = (now - state + whole_state) / count
        return (
            f"Sharded over {count} ranks, these would take about {format_bytes(then)} on each, "
            f"in place of {format_bytes(now)}."
        )

    def as_text(self) -> str:
        rows, remarks = [("name", "shape", "placement", "norm", "grad norm")], [""]
        for depth, node in _walk(self.tree):
            size, norm, gradient = node.figures()
            label = (
                "  " * depth
                + plain(node.name, 60)
                + ("" if node.tensor or not node.kind else f" ({plain(node.kind, 40)})")
            )
            rows.append(
                (label, size, plain(node.tensor.placement, 60) if node.tensor else "", norm, gradient)
            )
            remarks.append(
                "; ".join(filter(None, [*remarks_on(node), node.tensor.note if node.tensor else ""]))
            )
        lines = text_table(rows[:_TEXT_ROWS], left=3).splitlines() if self.tensors else []
        width = max(map(len, lines), default=0)
        lines = [f"{line:{width}}  {plain(remark, 200)}".rstrip() for line, remark in zip(lines, remarks)]
        lines += [f"{len(rows) - _TEXT_ROWS:,} more rows are in .table."] * (len(rows) > _TEXT_ROWS)
        heading = [
            f"{plain(self.expression, 80)}: {plain(self.type, 120)} · {self.summary()}",
            *self.findings(),
        ]
        below = [text_table(self.memory_table()), self.saving(), *(plain(note, 400) for note in self.notes)]
        return "\n\n".join(filter(None, ("\n".join(filter(None, part)) for part in (heading, lines, below))))


def remarks_on(node: Node) -> list[str]:
    if node.tensor:
        return node.tensor.problems
    return [f"{node.troubles:,} with problems"] * bool(node.troubles and node.is_fold)


def _used(memory: Memory) -> int:
    return memory["parameters"] + memory["gradients"] + memory["optimizer"] + memory["rest"]


def _walk(node: Node, depth: int = 0) -> Iterator[tuple[int, Node]]:
    for child in node.children:
        yield depth, child
        if not child.is_fold:
            yield from _walk(child, depth + 1)
