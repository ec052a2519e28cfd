"""GHA-ViT's Top-k graph, held as its inputs so that a fused kernel never has to build it."""

import math
import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.graphs.caching import planned
from graphattn.graphs.graph import Dense, Graph
from graphattn.graphs.numerics import masked_softmax, no_autocast, widened
from graphattn.graphs.samples import DenseGraph, SampleGraph

SYMMETRIES = ("none", "upper", "lower", "all")
MIN_WEIGHT = 1e-3
MAX_NODES = 2**14


def picks(amount: int | float, candidates: int) -> int:
    """How many of `candidates` a count (int) or a share (float) picks."""
    count = max(round(amount * candidates), 1) if isinstance(amount, float) else amount
    return min(count, candidates)


@planned
def _picks_table(amount: int | float, share: bool, nodes: int, device: torch.device) -> Tensor:
    """`picks` for each number of candidates. `share` keeps 1.0 and 1 apart in the cache."""
    return torch.tensor([picks(amount, count) for count in range(nodes + 1)], device=device)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TopKGraph(SampleGraph):
    q: Tensor
    k: Tensor
    amount: int | float
    symmetrize: str
    self_loops: bool
    binary: bool
    calibration: tuple[Tensor, Tensor] | None = None
    """Eq. 8's `A_I` and `A_w`, over the nodes of the grid."""
    within: Graph | None = None
    global_tokens: int = 0
    dilation: int = 1
    nearest: bool = False
    """Whether this is a k-NN graph, which is sparse, so that its sums need no scaling."""

    @property
    def home(self) -> torch.device:
        return self.q.device

    @property
    def plain(self) -> bool:
        """Whether every node picks among all nodes, which is the case that fused kernels cover."""
        unconfined = self.within is None and self.mask is None
        return unconfined and self.global_tokens == 0 and self.dilation == 1

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph's q": self.q}

    def evaluated(self) -> DenseGraph:
        exists, values = self.dense(self.home)
        return DenseGraph(nodes=self.nodes, options=self.options, exists=exists, values=values)

    def sum_divisor(self) -> float | Tensor:
        if self.nearest:
            return 1.0
        return self.nodes if self.plain else self._allowed().sum(-1, keepdim=True).clamp(min=1)

    def dense(self, device: torch.device) -> Dense:
        with no_autocast(device):
            q, k = widened(self.q), widened(self.k)
            if self.mask is not None:
                q, k = (torch.where(self.mask[:, None, :, None], x, 0) for x in (q, k))
            logits = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
            allowed = None if self.plain else self._allowed()
            exists = self._select(logits.detach(), allowed)
            weights = None
            if not self.binary:
                count = self.nodes if allowed is None else allowed.sum(-1, keepdim=True)
                weights = self._symmetrized(
                    torch.where(exists, count * masked_softmax(logits, allowed), 0)
                )
            exists = self._symmetrized(exists)
            exists = exists if allowed is None else exists & allowed
            return Dense(exists, self._calibrated(weights, logits))

    def _allowed(self) -> Tensor:
        """The pairs that may become edges."""
        if self.within is not None:
            return self.without_padding(self.within.dense(self.home).exists)
        shape = (self.nodes, self.nodes)
        return self.without_padding(torch.ones(shape, dtype=torch.bool, device=self.home))

    def _select(self, logits: Tensor, allowed: Tensor | None) -> Tensor:
        node = torch.arange(self.nodes, device=logits.device)
        count: int | Tensor
        if allowed is None:
            most = count = picks(self.amount, self.nodes)
            chosen = top(logits, count, most)
        else:
            leader = (node < self.global_tokens) | (node[:, None] < self.global_tokens)
            candidate = allowed & ~leader
            share = isinstance(self.amount, float)
            table = _picks_table(self.amount, share, operator.index(self.nodes), logits.device)
            count = table[candidate.sum(-1, keepdim=True)]
            logits = logits.masked_fill(~candidate, -math.inf)
            if self.dilation == 1:
                chosen = top(logits, count, picks(self.amount, self.nodes))
            else:
                chosen = _every_nth(logits, count, self.dilation)
            chosen = chosen & candidate | leader
        if self.self_loops:
            chosen = chosen | (node == node[:, None])
        return chosen if allowed is None else chosen & allowed

    def _symmetrized(self, matrix: Tensor) -> Tensor:
        if self.symmetrize == "none":
            return matrix
        mirror = matrix.transpose(-2, -1)
        boolean = matrix.dtype == torch.bool
        if self.symmetrize == "all":
            return matrix | mirror if boolean else torch.maximum(matrix, mirror)
        node = torch.arange(self.nodes, device=matrix.device)
        kept = node[:, None] <= node if self.symmetrize == "upper" else node[:, None] >= node
        return kept & matrix | ~kept & mirror if boolean else torch.where(kept, matrix, mirror)

    def _calibrated(self, weights: Tensor | None, logits: Tensor) -> Tensor | None:
        if self.calibration is not None:
            leaders = (self.global_tokens, 0, self.global_tokens, 0)
            shift, gain = (table.to(logits.dtype) for table in self.calibration)
            shifted = F.pad(shift, leaders) + (1.0 if weights is None else weights)
            weights = shifted * F.pad(gain, leaders, value=1.0)
        return None if weights is None else weights.clamp(min=MIN_WEIGHT)


def top(scores: Tensor, count: int | Tensor, most: int) -> Tensor:
    """Exactly `count` (at most `most`) largest scores of each row; on a tie the lower index wins.

    It goes by the threshold and not by `topk`'s indices, whose ties differ between runtimes.
    """
    if isinstance(count, int):
        threshold = scores.topk(most, sorted=False).values.amin(-1, keepdim=True)
    else:
        last = (count - 1).clamp(min=0).expand(*scores.shape[:-1], 1)
        threshold = scores.topk(most).values.gather(-1, last)
    above, tied = scores > threshold, scores == threshold
    spare = count - above.sum(-1, keepdim=True)
    return above | tied & (tied.cumsum(-1, dtype=torch.int32) <= spare)


def _every_nth(scores: Tensor, count: Tensor, step: int) -> Tensor:
    rank = scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return (rank % step == 0) & (rank < count * step)
