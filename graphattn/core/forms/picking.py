"""Picking the largest scores of each row, as Top-k and k-NN both do."""

from numbers import Integral, Real

import torch
from torch import Tensor

from graphattn.core.tensors.caching import planned
from graphattn.core.tensors.tracing import pinned
from graphattn.errors import InputError, check_count


def check_amount(k: object, name: str = "k") -> int | float:
    if isinstance(k, Integral):
        return check_count(name, k)
    if isinstance(k, Real) and 0 < float(k) <= 1:
        return float(k)
    raise InputError(
        f"{name} must be a count (int, at least 1) or a share (float in (0, 1]), got {k!r}"
    )


def picks(amount: int | float, candidates: int) -> int:
    """How many of `candidates` a count (int) or a share (float) picks."""
    candidates = pinned([candidates])[0]
    count = max(round(amount * candidates), 1) if isinstance(amount, float) else amount
    return pinned([min(count, candidates)])[0]


def picks_of_each(amount: int | float, candidates: Tensor, most: int) -> Tensor:
    """`picks` for a tensor of numbers of candidates, none of which is above `most`."""
    if not isinstance(amount, float):
        return candidates.clamp(max=amount)
    if torch.compiler.is_compiling():  # which may have made the share symbolic
        amount = pinned([int(amount * 2**62)])[0] / 2**62
    return _shares(amount, pinned([most])[0], candidates.device)[candidates]


@planned
def _shares(share: float, most: int, device: torch.device) -> Tensor:
    return torch.tensor([picks(share, count) for count in range(most + 1)], device=device)


def top(scores: Tensor, count: int | Tensor, most: int) -> Tensor:
    """Exactly `count` (at most `most`) largest scores of each row; on a tie the lower index wins.

    It goes by the threshold and not by `topk`'s indices, whose ties differ between runtimes.
    """
    if isinstance(count, Tensor):
        last = (count - 1).clamp(min=0).expand(*scores.shape[:-1], 1)
        threshold = scores.topk(most).values.gather(-1, last)
    else:
        threshold = scores.topk(most, sorted=False).values.amin(-1, keepdim=True)
    above, tied = scores > threshold, scores == threshold
    spare = count - above.sum(-1, keepdim=True)
    return above | tied & (tied.cumsum(-1, dtype=torch.int32) <= spare)
