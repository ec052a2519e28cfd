"""Walking over the blocks: which is next, and which queries and keys it holds."""

from typing import Any, NamedTuple

from graphattn.core.backends.numba.attention import Cells, Side
from graphattn.core.backends.numba.blocks import DEPTH, LANES_OF_A_BLOCK, POINTERS, Block
from graphattn.core.backends.numba.job import IntsAt, Strided, has_ints, plane, skip
from graphattn.core.backends.numba.products import Frame
from graphattn.core.backends.numba.simd import LINE, WIDTH, prefetch, present, step

_GRAIN = 48
"""Chunks are multiples of it, and so of a patch's 6 keys and of every vector width."""
CHUNK = 6 * _GRAIN
"""A block with more keys takes them in chunks, under a running softmax."""


class Walk(NamedTuple):
    """The work is a list of *visits*: by sample, then run of heads, then block or bundle."""

    shares: IntsAt
    """For each task and one more: its first visit."""
    heads: int
    together: int
    """How many heads one visit serves."""
    visits: int
    """How many each sample and run of heads takes."""
    span: int
    """How many blocks one visit serves: 1, or `WIDTH` for a bundle of blocks with one query."""
    blocks: int
    cells: int
    longest: int
    """The most keys of a block."""
    key_count: int
    by_sample: int
    by_head: int
    """With `by_sample`, the strides of `starts`."""
    queries: IntsAt
    starts: IntsAt
    keys: IntsAt
    stops: IntsAt
    bits: IntsAt
    """These five are those of `Packed`."""
    skips: int
    """Whether absent keys are left out, which moves the others from their cells."""
    query_mask: Strided
    key_mask: Strided
    """Null, or 0 for padding."""


class Visit(NamedTuple):
    sample: int
    head: int
    block: int
    """The first of each."""
    sizes: Any
    """Points at the number of lanes, at that of keys, and at the bits of the real lanes."""
    queries: Any
    """Each lane's, and −1 up to a whole strip."""
    cells: Any
    """Each lane's cell in its block."""
    keys: Any
    """An absent one is negative; in a mask, `~key`."""
    bits: Any
    ahead: int
    """How far from these five the next visit's are."""


def room_for_lists(walk: Walk) -> int:
    """How many integers `arrive` needs, with some for `gather` to read ahead."""
    half = 3 + 2 * (walk.cells * walk.span + WIDTH) + (walk.longest + 1) * (walk.span + 1)
    return 2 * half + DEPTH + POINTERS


@step
def arrive(lists: Any, walk: Walk, number: int, first: int, last: int) -> Visit:
    """Visit `number`. The nodes are listed one visit early, in the halves of `lists` by turns."""
    for upcoming in range(number + (number > first), number + 2):
        visit = _visit(lists, walk, upcoming, last)
        _list_queries(visit, walk)
        _list_keys(visit, walk)
    return _visit(lists, walk, number, last)


@step
def _visit(lists: Any, walk: Walk, number: int, last: int) -> Visit:
    lanes, keys = walk.cells * walk.span + WIDTH, walk.longest + 1
    half, turn = 3 + 2 * lanes + keys * (walk.span + 1), number & 1
    run, stop = divmod(min(number, last - 1), walk.visits)
    sample, head = divmod(run * walk.together, walk.heads)
    own = skip(lists, turn * half)
    return Visit(
        sample=sample,
        head=head,
        block=stop * walk.span,
        sizes=own,
        queries=skip(own, 3),
        cells=skip(own, 3 + lanes),
        keys=skip(own, 3 + 2 * lanes),
        bits=skip(own, 3 + 2 * lanes + keys * walk.span),
        ahead=-half if turn else half,
    )


@step
def first_entry(visit: Visit, walk: Walk, own: int) -> Any:
    """Points at where the entries of the visit's block `own` start, and then at where they stop."""
    number = visit.sample * walk.by_sample + visit.head * walk.by_head + visit.block + own
    return skip(walk.starts, number)


@step
def _list_queries(visit: Visit, walk: Walk) -> None:
    """Padding is absent, and so is a query without bits. Only bits and bundles keep its lane."""
    masked, lanes, first = has_ints(walk.bits), 0, visit.block * walk.cells
    keeps_lanes, step_of_cell = masked or walk.span > 1, int(walk.span == 1)
    for cell in range(min(walk.cells * walk.span, walk.blocks * walk.cells - first)):
        node = walk.queries[first + cell]
        real = node >= 0 and _is_real(walk.query_mask, visit, node)
        visit.queries[lanes], visit.cells[lanes] = node if real else -1, cell * step_of_cell
        lanes += real or keeps_lanes
    for lane in range(lanes, lanes + WIDTH):
        visit.queries[lane], visit.cells[lane] = -1, 0
    visit.sizes[0] = walk.span if walk.span > 1 else lanes
    if masked:
        _drop_queries_without_bits(visit, walk)


@step
def _drop_queries_without_bits(visit: Visit, walk: Walk) -> None:
    entries, attending, real, lanes = first_entry(visit, walk, 0), 0, 0, 0
    for entry in range(entries[0], entries[1]):
        attending |= walk.bits[entry]
    for lane in range(walk.cells):
        if attending >> lane & 1 and visit.queries[lane] >= 0:
            real, lanes = real | 1 << lane, lane + 1
        else:
            visit.queries[lane] = -1
    visit.sizes[0], visit.sizes[2] = lanes, real


@step
def _list_keys(visit: Visit, walk: Walk) -> None:
    """Padding is absent, and so is a key that only padding attends to. One is always listed."""
    span, most = walk.span, 1
    for own in range(span):
        count = 0
        if visit.sizes[0] if span == 1 else visit.queries[own] >= 0:
            count = _list_runs(visit, walk) if has_ints(walk.bits) else _list_row(visit, walk, own)
        for earlier in range(own if count > most else 0):
            for cell in range(most, count):
                visit.keys[cell * span + earlier] = -1
        most = max(most, count)
        for cell in range(count, most):
            visit.keys[cell * span + own] = -1
    visit.sizes[1] = most


@step
def _list_row(visit: Visit, walk: Walk, own: int) -> int:
    entries, count = first_entry(visit, walk, own), 0
    if not (walk.skips or present(walk.key_mask.start)):
        keys, count = skip(walk.keys, entries[0]), int(entries[1] - entries[0])
        for cell in range(count):
            visit.keys[cell * walk.span + own] = keys[cell] if keys[cell] < walk.key_count else -1
        return count
    for entry in range(entries[0], entries[1]):
        node = walk.keys[entry]
        real = 0 <= node < walk.key_count and _is_real(walk.key_mask, visit, node)
        visit.keys[count * walk.span + own] = node if real else -1
        count += real or not walk.skips
    return count


@step
def _list_runs(visit: Visit, walk: Walk) -> int:
    entries, count = first_entry(visit, walk, 0), 0
    for entry in range(entries[0], entries[1]):
        bits = walk.bits[entry] & visit.sizes[2]
        for node in range(walk.keys[entry], walk.stops[entry]):
            real = bits != 0 and _is_real(walk.key_mask, visit, node)
            visit.keys[count], visit.bits[count] = node if real else ~node, bits
            count += real or not walk.skips
    return count


@step
def _is_real(mask: Strided, visit: Visit, node: int) -> bool:
    return not present(mask.start) or mask.start[visit.sample * mask.batch + node * mask.node] != 0


@step
def chunk_size(visit: Visit) -> int:
    """As even as can be."""
    keys = visit.sizes[1]
    if keys <= CHUNK:
        return CHUNK
    size = -(-keys // -(-keys // CHUNK))
    return size + -size % _GRAIN  # type: ignore[no-any-return]


@step
def cells_of(visit: Visit, walk: Walk, head: int, lane: int, key: int, spare: Block) -> Cells:
    """The queries from `lane` on that are computed together, and the chunk from `key` on."""
    lanes = min(visit.sizes[0] - lane, LANES_OF_A_BLOCK)
    count = min(visit.sizes[1] - key, chunk_size(visit))
    queries_ahead = keys_ahead = visit.ahead
    if walk.span == 1 and visit.sizes[1] > DEPTH:  # the next visit is too far off
        queries_ahead, keys_ahead = 0, DEPTH
    queries = Side(skip(visit.queries, lane), lanes + -lanes % WIDTH, queries_ahead)
    keys = Side(skip(visit.keys, key * walk.span), count * walk.span, keys_ahead)
    return Cells(visit.sample, head, queries, keys, Frame(lanes, count, spare))


@step
def warm(tensor: Strided, dim: int, at: Cells, ahead: int, lane: int) -> None:
    """Prefetch the next visit's queries for the strip at `lane`."""
    first, nodes = plane(tensor, at.sample, at.head), skip(at.updates.nodes, ahead + lane)
    for column in range(0, dim, LINE):
        for own in range(WIDTH):
            prefetch(first, max(nodes[own], 0) * tensor.node + column)
