"""The check of a routed call: how many groups each sample and head must hear key by key."""

import math

import torch
from torch import Tensor

from graphattn.core.backends.call import Call, Dot
from graphattn.core.backends.routed import GOLDEN, TURN, grouped_rows
from graphattn.core.forms.base import Form
from graphattn.core.forms.blocks import Blocks
from graphattn.core.forms.heads import PerHead
from graphattn.core.forms.routed import Routes, query_tiles
from graphattn.core.tensors.precision import no_autocast, widened
from graphattn.core.tensors.tracing import is_eager, pinned

QUERIES = 64
"""How many are checked."""
LEAST_KEYS = 64
"""Smaller budgets save next to nothing, as the means cost more."""
STEP = 2**0.5
"""From one budget that is tried to the next."""
WORTHWHILE = 0.7
"""The share of the keys, means included, from which dense attention is as fast. In half precision
that can be twice as fast, so the share is halved."""
_LOWEST_POWER = -60
"""A smaller weight would lead to subnormal products, which are slow."""


def checked(call: Call) -> Call:
    """`call`, with a budget for each sample and head if its graph asks for a check."""
    form, routes = call.form, call.form.source
    if not isinstance(routes, Routes) or routes.tolerance is None:
        return call
    if call.key != ("routed", "softmax_sum", "dot") or call.v.shape[0] == 0:
        return call
    assert isinstance(call.score, Dot)
    tolerance = routes.tolerance
    routes = routes._replace(rows=grouped_rows(call, routes), tolerance=None)
    with torch.no_grad(), no_autocast(call.v.device):
        picks = _smallest_budgets(call.score, form, routes, tolerance)
    groups, size = pinned(routes.members.shape[2:])
    fewest, most = [0] * call.heads, [groups] * call.heads  # any budget that cannot be read fits
    if is_eager(call.v) and not picks.is_meta:
        routes.budgets.append((picks * size).clamp(max=form.sensors - form.global_tokens))
        fewest, most = picks.amin(0).tolist(), picks.amax(0).tolist()
    forms = []
    for head in range(call.heads):
        own = routes.of_head(head, call.heads)._replace(picks=most[head])
        if fewest[head] < most[head]:
            own = own._replace(sample_picks=picks[:, head : head + 1], fewest_picks=fewest[head])
        forms.append(Blocks(**form.sides(), source="" if fewest[head] >= groups else own))
    return call._replace(form=PerHead(**form.sides(), forms=tuple(forms)))


def _smallest_budgets(score: Dot, form: Form, routes: Routes, tolerance: float) -> Tensor:
    """`(batch, heads)` numbers of groups: all where no worthwhile budget is close enough."""
    assert routes.rows is not None
    q, (groups, size), device = score.q.detach(), pinned(routes.members.shape[2:]), score.q.device
    tried = torch.tensor([*_worthwhile(groups, size, q.dtype), groups], device=device)
    nodes = _spread_queries(form, device).expand(q.shape[0], -1)
    tiles, slots = query_tiles(form)
    sample, tile = torch.arange(q.shape[0], device=device)[:, None], slots[nodes] // tiles.shape[1]
    queries = widened(q[sample, :, nodes]) * score.scale
    ranks = _ranks(routes.ranking.expand(*q.shape[:2], -1, -1)[sample, :, tile])
    picked = (ranks[..., None, :] < tried[:, None]).to(queries.dtype)
    counts = routes.counts(form).to(queries.dtype).expand(*q.shape[:2], -1)
    errors, powers = [], []
    for head in range(q.shape[1]):  # one at a time stays in the cache
        keys, values = (widened(x.detach()[:, head]) for x in routes.rows)
        routed = _outputs(
            queries[:, :, head], keys, values, counts[:, head], picked[:, :, head], size
        )
        exact = routed[:, :, -1:]
        errors.append((routed - exact).square().sum((1, 3)))
        powers.append(exact.square().sum((1, 2, 3)))
    allowed = tolerance**2 * torch.stack(powers, 1).mean(1)
    close = torch.stack(errors, 1) <= allowed[:, None, None]
    return torch.where(close, tried, groups).amin(-1)


def _worthwhile(groups: int, size: int, dtype: torch.dtype) -> list[int]:
    """The budgets to try, in groups."""
    keys = WORTHWHILE * groups * size / (2 if dtype.itemsize == 2 else 1)
    most = max((keys - groups) / size, 1)
    steps = int(math.log(max(most * size / LEAST_KEYS, 1), STEP))
    return sorted({max(round(most / STEP**step), 1) for step in range(steps + 1)})


def _spread_queries(form: Form, device: torch.device) -> Tensor:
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
    queries: Tensor, keys: Tensor, values: Tensor, counts: Tensor, picked: Tensor, size: int
) -> Tensor:
    """One head's routed output `(batch, queries, budgets, dim)`.

    A routed softmax is the one over the global tokens and the means, plus what its numerator and
    its denominator gain by each group that is heard key by key.

    Args:
        queries: `(batch, queries, dim)`, scaled.
        keys: `(batch, rows, dim)`: the global tokens, the groups' members, and their means.
        values: Likewise.
        counts: `(batch, rows)`: how many real keys each row stands for.
        picked: `(batch, queries, budgets, groups)`.
        size: That of a group.
    """
    groups = picked.shape[3]
    members = slice(-groups * (size + 1), -groups)

    def coarse(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, : members.start], rows[:, members.stop :]], 1)

    def by_group(rows: Tensor) -> Tensor:
        return torch.unflatten(rows[:, members], 1, (groups, size))

    scores = (keys @ queries.mT).add_(counts.clamp(max=1).log()[..., None])
    weights = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=_LOWEST_POWER).exp_()
    heard = coarse(weights) * coarse(counts)[..., None]
    numerator, denominator = heard.mT @ coarse(values), heard.sum(1)

    of_means, real = weights[:, -groups:, None], by_group(counts)[..., None]
    excess = by_group(weights).addcmul_(real, of_means, value=-1)
    gained = excess.mT @ by_group(values)
    numerator = numerator[:, :, None] + picked @ gained.transpose(1, 2)
    return numerator / (denominator[..., None, None] + picked @ excess.sum(2).mT[..., None])
