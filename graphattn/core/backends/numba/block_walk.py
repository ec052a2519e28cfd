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
    """These five are those of `Blocks`."""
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
    """An absent one is negative: `~key`."""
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
    masked, attending = has_ints(walk.bits), -1
    if masked:
        entries, attending = first_entry(visit, walk, 0), 0
        for entry in range(entries[0], entries[1]):
            attending |= walk.bits[entry]
    lanes, real_lanes, first = 0, 0, visit.block * walk.cells
    for cell in range(walk.cells * walk.span):
        node = walk.queries[first + cell] if first + cell < walk.blocks * walk.cells else -1
        real = node >= 0 and attending >> (cell & 63) & 1 != 0
        real = real and _is_real(walk.query_mask, visit, node)
        visit.queries[lanes], visit.cells[lanes] = node if real else -1, cell * (walk.span == 1)
        real_lanes |= real << (lanes & 63)
        lanes += real or masked or walk.span > 1
    while walk.span == 1 and lanes and visit.queries[lanes - 1] < 0:
        lanes -= 1
    visit.sizes[0], visit.sizes[2] = lanes, real_lanes
    for lane in range(lanes, lanes + WIDTH):
        visit.queries[lane] = -1


@step
def _list_keys(visit: Visit, walk: Walk) -> None:
    """Padding is absent, and so is a key that only padding attends to. One is always listed."""
    masked, span, most = has_ints(walk.bits), walk.span, 1
    for own in range(span):
        count, entries = 0, first_entry(visit, walk, own)
        if visit.queries[own] >= 0 or (span == 1 and visit.sizes[0]):
            for entry in range(entries[0], entries[1]):
                first, bits = walk.keys[entry], walk.bits[entry] & visit.sizes[2] if masked else -1
                for node in range(first, walk.stops[entry] if masked else first + 1):
                    real = bits != 0 and 0 <= node < walk.key_count
                    real = real and _is_real(walk.key_mask, visit, node)
                    visit.keys[count * span + own] = node if real else ~max(node, 0)
                    visit.bits[count] = bits
                    count += real or not walk.skips
        for earlier in range(own if count > most else 0):
            for cell in range(most, count):
                visit.keys[cell * span + earlier] = -1
        most = max(most, count)
        for cell in range(count, most):
            visit.keys[cell * span + own] = -1
    visit.sizes[1] = most


@step
def _is_real(mask: Strided, visit: Visit, node: int) -> bool:
    return not present(mask.start) or mask.start[visit.sample * mask.batch + node * mask.node] != 0


@step
def chunk_size(visit: Visit) -> int:
    """As even as can be."""
    keys = visit.sizes[1]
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
