"""A model across the ranks as HTML with no script.

The layout is in inline styles. model_html.css, which an untrusted notebook loses, fits it to a narrow page.
The CSS classes have one letter, because the HTML is saved in the notebook: r is a row, and m a memory bar.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from ezpz_nb.protocol.ranks import format_ranks
from ezpz_nb.views import regions
from ezpz_nb.views.charts import as_image
from ezpz_nb.views.models import Model, Node, Tensor, remarks_on
from ezpz_nb.views.styles import framed
from ezpz_nb.views.text import COLOURS, GREY, RED, escape_html, join_nonempty, name_ranks_briefly

_MAX_BYTES = 230_000
# The most children that are drawn of a fold, and of any other node. These are tried in turn until the tree
# fits in `_MAX_BYTES`, so folded blocks are dropped first, and then the ends of long lists.
_CHILD_LIMITS = ((math.inf, math.inf), (8, 256), (0, 256), (0, 64), (0, 16), (0, 4), (0, 1))
_OPEN_ROWS = 60  # a larger module starts folded, unless it has a problem
# The picture of a tensor's shards: its size in pixels, and the most bands that it is divided into.
_WIDTH = 48
_HEIGHT = 24
_MAX_BANDS = 8
_MEMORY_COLOURS = {
    "parameters": COLOURS[0],
    "gradients": COLOURS[1],
    "optimizer": COLOURS[2],
    "rest": "#8884",
}
_ROW_STYLE = (
    "display:grid;grid-template-columns:1fr 7em 16em 5.6em 5.6em;gap:0 .8em;align-items:center;"
    "text-align:right;border-top:1px solid #8883"
)
_LEFT = "text-align:left"

_Holders = tuple[tuple[regions.Block, tuple[int, ...]], ...]  # each block, with the ranks that hold it


def as_html(model: Model) -> str:
    name = escape_html(model.expression, 80)
    kind = escape_html(model.type, 120)
    parts = [f"<style>{_style_sheet()}</style><div><b>{name}</b> {kind} · {model.summary()}</div>"]
    parts += [f"<div>{_in_red(line)}</div>" for line in model.findings()]
    if model.tensors:
        headings = _row([f"<i>{each}</i>" for each in ("name", "shape", "placement", "norm", "grad norm")])
        parts.append(_indented(headings + _tree_that_fits(model.tree)))
    parts.append(_memory_table(model))
    notes = [model.sharding_hint(), *model.notes]
    parts += [f"<div><i>{escape_html(note, 400)}</i></div>" for note in notes if note]
    return framed("ezpz-tree", "".join(parts))


@functools.cache
def _style_sheet() -> str:
    return " ".join(Path(__file__).with_suffix(".css").read_text(encoding="utf-8").split())


def _indented(rows: str) -> str:
    return f'<div style="margin-left:1.2em">{rows}</div>'


def _row(cells: Sequence[str], remarks: Sequence[str] = ()) -> str:
    """Five cells side by side, and a line below them for each remark."""
    name, size, placement, norm, grad_norm = cells
    parts = [
        f'<span style="{_LEFT};min-width:0">{name}</span>',
        f"<span>{size}</span>",
        f'<span style="{_LEFT}">{placement}</span>',
        f"<span>{norm}</span>",
        f"<span>{grad_norm}</span>",
        *(f'<span style="{_LEFT};grid-column:span 5;padding-left:1em">{each}</span>' for each in remarks),
    ]
    return f'<div class="r" style="{_ROW_STYLE}">{" ".join(parts)}</div>'


def _tree_that_fits(root: Node) -> str:
    for in_folds, in_others in _CHILD_LIMITS:
        tree = _TreeWriter(in_folds, in_others).children(root)
        if len(tree.encode()) < _MAX_BYTES:
            break
    return tree


class _TreeWriter:
    """Writes at most `in_folds` children of each fold, and `in_others` of each other node."""

    def __init__(self, in_folds: float, in_others: float) -> None:
        self._in_folds = in_folds
        self._in_others = in_others
        self._size = 0  # of the rows written so far

    def children(self, node: Node) -> str:
        children = node.children
        limit = self._in_folds if node.is_fold else self._in_others
        count = int(min(len(children), limit))
        problems_first = sorted(range(len(children)), key=lambda index: children[index].problem_count == 0)
        rows = []
        for index in sorted(problems_first[:count]):
            if self._size < _MAX_BYTES:
                rows.append(self._node(children[index]))
        if count < len(children):
            rows.append(f"<div><i>{len(children) - count:,} more rows are in .table</i></div>")
        return "".join(rows)

    def _node(self, node: Node) -> str:
        row = _row_of(node)
        self._size += len(row)
        if node.tensor:
            return row
        starts_open = not node.is_fold and (node.problem_count > 0 or _count_rows(node) <= _OPEN_ROWS)
        tag = "<details open>" if starts_open else "<details>"
        summary = f'<summary style="list-style-position:outside">{row}</summary>'
        return f"{tag}{summary}{_indented(self.children(node))}</details>"


def _row_of(node: Node) -> str:
    tensor = node.tensor
    name = escape_html(node.name, 80)
    kind = node.kind
    placement = ""
    if tensor is None:
        name = f"<b>{name}</b>"
    else:
        placement = f"{_shards_image(tensor)} {escape_html(tensor.placement, 100)}"
        if tensor.role == "buffer":
            kind = join_nonempty(" ", [kind, "buffer"])
    label = f"{name} <i>{escape_html(kind, 60)}</i>"
    size, norm, grad_norm = node.figures()
    remarks = []
    if problems := remarks_on(node):
        remarks.append(_in_red(" · ".join(problems)))
    if tensor and tensor.note:
        remarks.append(f"<i>{escape_html(tensor.note, 200)}</i>")
    return _row([label, size, placement, norm, grad_norm], remarks)


def _count_rows(node: Node) -> int:
    return 1 + sum(1 if each.is_fold else _count_rows(each) for each in node.children)


def _in_red(text: str) -> str:
    return f'<b style="color:{RED}">{escape_html(text, 300)}</b>'


def _shards_image(tensor: Tensor) -> str:
    holders = tuple((block, tuple(ranks)) for block, ranks in tensor.holders.items())
    return _draw_shards(tensor.extent, holders) if holders else ""


@functools.lru_cache(maxsize=256)
def _draw_shards(extent: tuple[int, ...], holders: _Holders) -> str:
    """The tensor as a box, with rows downwards, and each block in the colour of its first rank."""
    sharded_dims = []
    for dim, size in enumerate(extent):
        if any(block[dim] != (0, size) for block, _ in holders):
            sharded_dims.append(dim)
    down, across = _dims_to_draw(sharded_dims, len(extent))
    max_bands = _MAX_BANDS if len(sharded_dims) == 1 else _MAX_BANDS // 2

    def bands(dim: int | None, pixels: int) -> list[tuple[int, float, float]]:
        """Each band's first index, position and size. Among many blocks, one band stands for several."""
        if dim is None:
            return [(0, 0, pixels)]
        size = extent[dim]
        starts = regions.edges([block for block, _ in holders], dim, size)[:-1]
        starts = starts[:: math.ceil(len(starts) / max_bands)]
        positions = [round(index * pixels / size, 1) for index in (*starts, size)]
        return [
            (start, begin, round(end - begin, 1))
            for start, begin, end in zip(starts, positions, positions[1:])
        ]

    ranks_by_corner: dict[tuple[int, int], tuple[int, ...]] = {}
    for block, ranks in holders:
        row = 0 if down is None else block[down][0]
        column = 0 if across is None else block[across][0]
        ranks_by_corner.setdefault((row, column), ranks)
    columns = bands(across, _WIDTH)
    shapes = []
    for row, y, height in bands(down, _HEIGHT):
        for column, x, width in columns:
            holder_ranks = ranks_by_corner.get((row, column))
            shapes.append(_draw_block(x, y, width, height, holder_ranks, is_sharded=bool(sharded_dims)))
    svg = (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{_WIDTH}' height='{_HEIGHT}' fill='#fff' "
        f"style='font:10px sans-serif;text-anchor:middle'>{''.join(shapes)}</svg>"
    )
    description = _describe_shards(holders, is_sharded=bool(sharded_dims))
    title = f'title="{description}" ' if sharded_dims else ""
    return as_image(svg, description).replace(
        "<img ", f'<img {title}style="margin:1px .2em 1px 0;vertical-align:middle" '
    )


def _dims_to_draw(sharded_dims: list[int], ndim: int) -> tuple[int | None, int | None]:
    """The dimension that runs down the box, and the one that runs across it."""
    if len(sharded_dims) > 1:
        return sharded_dims[0], sharded_dims[1]
    if not sharded_dims:
        return None, None
    if sharded_dims == [0] and ndim > 1:
        return 0, None
    return None, sharded_dims[0]


def _draw_block(
    x: float, y: float, width: float, height: float, ranks: Sequence[int] | None, is_sharded: bool
) -> str:
    outline = f"M{x:g} {y:g}h{width:g}v{height:g}H{x:g}z"
    if ranks is None:  # no rank holds it
        return f"<path d='{outline}' fill='none' stroke='{RED}' stroke-dasharray='2'/>"
    is_replicated = len(ranks) > 1 and not is_sharded
    rank_colours = [colour for colour in COLOURS if colour != GREY]
    fill = GREY if is_replicated else rank_colours[ranks[0] % len(rank_colours)]
    shape = f"<path d='{outline}' fill='{fill}'/>"
    label = format_ranks(ranks, 4)
    if height >= 10 and 5.5 * len(label) <= width:
        shape += f"<text x='{x + width / 2:g}' y='{y + height / 2 + 3.5:g}'>{label}</text>"
    return shape


def _describe_shards(holders: _Holders, is_sharded: bool) -> str:
    parts = []
    for block, ranks in holders[:3]:
        what = regions.spell("", False, [block]) if is_sharded else "all"
        parts.append(f"{name_ranks_briefly(ranks)}: {what}")
    if len(holders) > 3:
        parts.append("…")
    return "; ".join(parts)


def _swatch(colour: str, width: float) -> str:
    style = f"display:inline-block;width:{width:.1f}px;height:10px;background-color:{colour}"
    return f'<span style="{style}"></span>'


def _memory_table(model: Model) -> str:
    headings, *text_rows = model.memory_table()
    size_rows = [
        [memory[part] for part in _MEMORY_COLOURS]  # type: ignore[literal-required]
        for _, memory in model.memory_rows()
    ]
    largest = max(map(sum, size_rows)) or 1
    head = ""
    for heading in headings:
        legend = _swatch(_MEMORY_COLOURS[heading], 10) if heading in _MEMORY_COLOURS else ""
        head += f"<th>{legend} {heading}</th>"
    body = ""
    for texts, sizes in zip(text_rows, size_rows):
        cells = "".join(f"<td>{text}</td>" for text in texts)
        bar = "".join(
            _swatch(colour, 160 * size / largest) for colour, size in zip(_MEMORY_COLOURS.values(), sizes)
        )
        body += f'<tr>{cells}<td class="m" style="text-align:left;white-space:nowrap">{bar}</td></tr>'
    return f'<table style="margin:.8em 0 .2em"><tr>{head}<th class="m"></th></tr>{body}</table>'
