"""A model across the ranks as HTML with no script. It can still be read with its styles removed."""

from __future__ import annotations

import functools
import itertools
import math

from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.views import regions
from ezpz_nb.views.charts import RED, as_image
from ezpz_nb.views.models import Model, Node, Tensor, remarks_on
from ezpz_nb.views.styles import styled
from ezpz_nb.views.text import COLOURS, escape_html, name_ranks_briefly

_MOST_BYTES = 230_000
_OPEN_ROWS = 60  # a larger module starts folded, unless it has a problem
_WIDTH, _HEIGHT, _CUTS = 48, 24, 8
_PARTS = {"parameters": COLOURS[0], "gradients": COLOURS[1], "optimizer": COLOURS[2], "rest": "#8884"}


def as_html(model: Model) -> str:
    findings = "".join(f"<div>{_alarm(line)}</div>" for line in model.findings())
    name, kind = escape_html(model.expression, 80), escape_html(model.type, 120)
    heading = f"<div><b>{name}</b> {kind} · {model.summary()}</div>"
    names = " ".join(f"<i>{each}</i>" for each in ("name", "shape", "placement", "norm", "grad norm"))
    notes = "".join(
        f"<div><i>{escape_html(line, 400)}</i></div>" for line in (model.saving(), *model.notes) if line
    )
    # Folded blocks go first, and then the ends of long lists.
    for in_folds, in_lists in ((math.inf, math.inf), (8, 256), (0, 256), (0, 64), (0, 16), (0, 4), (0, 1)):
        tree = _Tree(in_folds, in_lists).children(model.tree)
        if len(tree.encode()) < _MOST_BYTES:
            break
    table = f'<div class="r">{names}</div>{tree}' if model.tensors else ""
    return styled(__file__, "ezpz-tree", heading + findings + table + _memory(model) + notes)


class _Tree:
    def __init__(self, in_folds: float, in_lists: float) -> None:
        """At most so many of a node's children are drawn."""
        self._in_folds, self._in_lists = in_folds, in_lists
        self._size = 0

    def children(self, node: Node) -> str:
        most = min(len(node.children), self._in_folds if node.is_fold else self._in_lists)
        kept = sorted(range(len(node.children)), key=lambda index: not node.children[index].troubles)[
            : int(most)
        ]
        rows = [self._node(node.children[index]) for index in sorted(kept) if self._size < _MOST_BYTES]
        left = len(node.children) - len(kept)
        return "".join(rows) + f'<div class="r"><i>{left:,} more rows are in .table</i></div>' * bool(left)

    def _node(self, node: Node) -> str:
        size, norm, gradient = node.figures()
        tensor, name = node.tensor, escape_html(node.name, 80)
        kind = " ".join(filter(None, [node.kind, "buffer" if tensor and tensor.role == "buffer" else ""]))
        label = f"{name if tensor else f'<b>{name}</b>'} <i>{escape_html(kind, 60)}</i>"
        place = f"{_picture(tensor)} {escape_html(tensor.placement, 100)}" if tensor else ""
        cells = [f"<span>{cell}</span>" for cell in (label, size, place, norm, gradient)]
        cells += [_alarm(" · ".join(remarks))] if (remarks := remarks_on(node)) else []
        cells += [f"<i>{escape_html(tensor.note, 200)}</i>"] if tensor and tensor.note else []
        self._size += len(row := " ".join(cells))
        if tensor:
            return f'<div class="r">{row}</div>'
        is_open = not node.is_fold and (node.troubles or _rows(node) <= _OPEN_ROWS)
        summary = f'<summary class="r">{row}</summary>'
        return f"<details{' open' * bool(is_open)}>{summary}{self.children(node)}</details>"


def _rows(node: Node) -> int:
    return 1 + sum(1 if each.is_fold else _rows(each) for each in node.children)


def _alarm(text: str) -> str:
    return f'<b style="color:{RED}">{escape_html(text, 300)}</b>'


def _picture(tensor: Tensor) -> str:
    holders = tuple((block, tuple(who)) for block, who in tensor.holders.items())
    return _draw(tensor.extent, holders) if holders else ""


@functools.lru_cache(maxsize=256)
def _draw(extent: tuple[int, ...], holders: tuple[tuple[regions.Block, tuple[int, ...]], ...]) -> str:
    """The tensor as a box, with rows downwards, and each part in the colour of its first rank."""
    split = [dim for dim, size in enumerate(extent) if any(block[dim] != (0, size) for block, _ in holders)]
    down = 0 if 0 in split and len(extent) > 1 else split[0] if len(split) > 1 else None
    across = next((dim for dim in split if dim != down), None)

    def bands(dim: int | None, length: int) -> list[tuple[int, float, float]]:
        """Each one's first index, place and size. Among many, one stands for several."""
        if dim is None:
            return [(0, 0, length)]
        starts = sorted({0, *(end for block, _ in holders for end in block[dim])} - {extent[dim]})
        starts = starts[:: -(-len(starts) // (_CUTS if len(split) == 1 else _CUTS // 2))]
        places = [round(each * length / extent[dim], 1) for each in (*starts, extent[dim])]
        return [(start, at, round(end - at, 1)) for start, at, end in zip(starts, places, places[1:])]

    by_corner = {
        tuple(0 if dim is None else block[dim][0] for dim in (down, across)): who
        for block, who in reversed(holders)
    }
    shapes = []
    for (row, y, height), (column, x, width) in itertools.product(
        bands(down, _HEIGHT), bands(across, _WIDTH)
    ):
        who = by_corner.get((row, column))
        is_everywhere = who and len(who) > 1 and not split
        fill = "none" if who is None else "#7c828c" if is_everywhere else COLOURS[who[0] % (len(COLOURS) - 1)]
        edge = f" stroke='{RED}' stroke-dasharray='2'" * (who is None)
        shapes.append(f"<path d='M{x:g} {y:g}h{width:g}v{height:g}H{x:g}z' fill='{fill}'{edge}/>")
        label = format_ranks(who, 4) if who else ""
        if label and height >= 10 and 5.5 * len(label) <= width:
            shapes.append(f"<text x='{x + width / 2:g}' y='{y + height / 2 + 3.5:g}'>{label}</text>")
    svg = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{_WIDTH}' height='{_HEIGHT}' fill='#fff' "
        f"style='font:10px sans-serif;text-anchor:middle'>{''.join(shapes)}</svg>"
    )
    parts = [
        f"{name_ranks_briefly(who)}: {regions.spell('', False, [block]) if split else 'all'}"
        for block, who in holders[:3]
    ]
    words = "; ".join(parts) + "; …" * (len(holders) > 3)
    return as_image(svg, words).replace("<img ", f'<img title="{words}" ' if split else "<img ")


def _memory(model: Model) -> str:
    (headings, *cells), rows = model.memory_table(), model.memory_rows()
    most = max(sum(each[part] for part in _PARTS) for _, each in rows) or 1  # type: ignore[literal-required]

    def swatch(colour: str, width: float) -> str:
        style = f"display:inline-block;width:{width:.1f}px;height:10px;background-color:{colour}"
        return f'<span style="{style}"></span>'

    head = "".join(
        f"<th>{swatch(_PARTS[each], 10) if each in _PARTS else ''} {each}</th>" for each in headings
    )
    body = ""
    for texts, (_, memory) in zip(cells, rows):
        bar = "".join(swatch(colour, 160 * memory[part] / most) for part, colour in _PARTS.items())  # type: ignore[literal-required]
        row = "".join(f"<td>{each}</td>" for each in texts)
        body += f'<tr>{row}<td class="m" style="text-align:left;white-space:nowrap">{bar}</td></tr>'
    return f'<table><tr>{head}<th class="m"></th></tr>{body}</table>'
