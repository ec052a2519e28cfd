"""The check of a routed call: how many groups each sample and head must hear key by key."""

import math

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.routed import GOLDEN, TURN, grouped_rows
from graphattn.core.forms.grouped import present
from graphattn.core.forms.routed import Routes, tiles_of
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.precision import no_autocast, widened
from graphattn.core.tensors.tracing import is_eager, pinned

QUERIES = 64
"""How many are checked."""
STEP = 2**0.5
"""From one budget that is tried to the next."""
WORTHWHILE = 0.7
"""The share of the keys, means included, from which dense attention is as fast. In half precision
that can be twice as fast, so the share is halved."""


def checked(call: Call) -> Call:
    """`call`, with a budget for each sample and head if its graph asks for a check."""
    form = call.form
    if not isinstance(form, Routes) or form.tolerance is None:
        return call
    if call.key != ("routed", "softmax_sum", "dot") or call.v.shape[0] == 0:
        return call
    with torch.no_grad(), no_autocast(call.v.device):
        picks = _smallest_budgets(call, form, form.tolerance)
    groups, size = pinned(form.members.shape[2:])
    if not is_eager(call.v) or picks.is_meta:  # the budgets cannot be read, so any must fit
        return call._replace(form=form.by_head([groups] * call.heads, picks, [0] * call.heads))
    form.budgets.append((picks * size).clamp(max=form.sensors - form.global_tokens))
    return call._replace(form=form.by_head(picks.amax(0).tolist(), picks, picks.amin(0).tolist()))


def _smallest_budgets(call: Call, form: Routes, tolerance: float) -> Tensor:
    """`(batch, heads)` numbers of groups: all where no worthwhile budget is close enough."""
    assert isinstance(call.score, Dot)
    (groups, size), device = pinned(form.members.shape[2:]), call.v.device
    tried = torch.tensor(_worthwhile(groups, size, call.v.dtype), device=device)
    nodes = _spread_queries(form, device).expand(call.v.shape[0], -1)
    tiles, slots = tiles_of(pinned(form.grid), pinned([form.global_tokens])[0], device)
    sample = torch.arange(nodes.shape[0], device=device)[:, None]
    tile = slots[nodes] // tiles.shape[1]
    errors, powers = [], []
    for head in range(call.heads):
        own = form.of_head(head, call.heads)
        q, k, v = (one_head(x.detach(), head, call.heads) for x in (*call.score[:2], call.v))
        ranking = own.ranking[:, 0].expand(nodes.shape[0], -1, -1)[sample, tile]
        queries = widened(q[sample, 0, nodes]) * call.score.scale
        exact, routed = _outputs(own, queries, k, v, _ranks(ranking)[:, :, None] >= tried[:, None])
        errors.append((routed - exact[:, :, None]).square().sum((1, 3)))
        powers.append(exact.square().sum((1, 2)))
    allowed = tolerance**2 * torch.stack(powers, 1).mean(1)
    close = torch.stack(errors, 1) <= allowed[:, None, None]
    return torch.where(close, tried, groups).amin(-1)


def _worthwhile(groups: int, size: int, dtype: torch.dtype) -> list[int]:
    """The budgets to try, in groups."""
    keys = WORTHWHILE * groups * size / (2 if dtype.itemsize == 2 else 1)
    most = max((keys - groups) / size, 1)
    return sorted({round(most / STEP**step) for step in range(int(math.log(most, STEP)) + 1)})


def _spread_queries(form: Routes, device: torch.device) -> Tensor:
    """`(batch or 1, QUERIES)` nodes: one from each equal run of the real ones.

    Its place in the run follows the golden ratio, or a grid's width could put all in one column.
    """
    leaders, run = form.global_tokens, torch.arange(QUERIES, device=device)[None]
    places = run * TURN + run * GOLDEN % TURN
    mask = form.update_mask if form.update_mask is not None or form.apart else form.sensor_mask
    if mask is None:
        return leaders + places * (form.updates - leaders) // (QUERIES * TURN)
    real = mask[:, leaders:].cumsum(1)
    wanted = places * real[:, -1:] // (QUERIES * TURN)
    before = (real[:, None, :-1] <= wanted[:, :, None]).sum(-1)
    return leaders + before


def _ranks(ranking: Tensor) -> Tensor:
    """Each group's place in `ranking`."""
    places = torch.arange(ranking.shape[-1], device=ranking.device).expand_as(ranking)
    return torch.zeros_like(ranking).scatter(-1, ranking, places)


def _outputs(
    form: Routes, queries: Tensor, k: Tensor, v: Tensor, as_mean: Tensor
) -> tuple[Tensor, Tensor]:
    """One head's exact output `(batch, queries, dim)`, and the routed one for every budget.

    `as_mean` is `(batch, queries, budgets, groups)`. A routed softmax is the exact one, less what
    each group that is heard as its mean loses from the numerator and the denominator.
    """
    (groups, size), leaders = pinned(form.members.shape[2:]), form.global_tokens
    seats, sizes, end = form.seats(), form.group_sizes(), leaders + groups * size
    keys, values = (widened(grouped_rows(form, x, seats, sizes))[:, 0] for x in (k, v))
    counts = torch.cat([present(seats[:, :, None], form.sensor_mask)[:, 0, 0], sizes[:, 0]], 1)
    scores = torch.baddbmm(counts.to(keys.dtype).log()[..., None], keys, queries.mT)
    weights = (scores - scores[:, :end].amax(1, keepdim=True)).clamp(min=-60).exp()

    grouped = torch.unflatten(weights[:, leaders:end], 1, (groups, size))
    sums = grouped.mT @ torch.unflatten(values[:, leaders:end], 1, (groups, size))
    numerator = sums.sum(1) + weights[:, :leaders].mT @ values[:, :leaders]
    denominator = weights[:, :end].sum(1)[..., None]

    of_means, as_mean = weights[:, end:], as_mean.to(keys.dtype)
    lost = torch.addcmul(sums, of_means[..., None], values[:, end:, None], value=-1)
    lost_weight = (grouped.sum(2) - of_means).mT[..., None]
    routed = numerator[:, :, None] - as_mean @ lost.transpose(1, 2)
    return numerator / denominator, routed / (denominator[..., None] - as_mean @ lost_weight)
