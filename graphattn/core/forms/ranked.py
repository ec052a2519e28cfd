"""The ranked layout: a Top-k graph held as its inputs, so that a fused kernel need not build it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from graphattn.core.forms import tables
from graphattn.core.forms.base import Form, Matrices, both
from graphattn.core.forms.blocks import Blocks, looped
from graphattn.core.forms.picking import picks, picks_of_each, top
from graphattn.core.tensors.heads import one_head
from graphattn.core.tensors.padding import zeroed
from graphattn.core.tensors.precision import no_autocast, widened
from graphattn.core.tensors.recomputing import in_blocks
from graphattn.core.tensors.softmax import masked_softmax

SYMMETRIES = ("none", "upper", "lower", "all")
MIN_WEIGHT = 1e-3
MAX_NODES = 2**14


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Ranked(Form):
    """Two node sets have no symmetry, self-loops or calibration."""

    layout: ClassVar[str] = "ranked"

    from_scores: bool = True
    q: Tensor
    k: Tensor
    """With as many heads as `q`."""
    amount: int | float
    symmetrize: str
    self_loops: bool
    binary: bool
    calibration: tuple[Tensor, Tensor] | None = None
    """Eq. 8's `A_I` and `A_w`, over the nodes of the grid."""
    within: Blocks | None = None
    """The pattern among whose edges it picks. It then runs as an edge list; see `forms.within`."""

    @property
    def kind(self) -> str:
        return "ranked" if self.within is None else "within"

    @property
    def home(self) -> torch.device:
        return self.q.device

    @property
    def plain(self) -> bool:
        """Whether every node picks among all sensors."""
        return not self.masked and self.global_tokens == 0 and self.within is None

    def batch_tensors(self) -> dict[str, Tensor]:
        return super().batch_tensors() | {"the graph's q": self.q}

    def with_masks(self, update_mask: Tensor | None, sensor_mask: Tensor | None) -> Self:
        """In a symmetric graph, a node that is padding on one side is so on both."""
        if self.symmetrize != "none":
            update_mask = sensor_mask = both(update_mask, sensor_mask)
        return super().with_masks(update_mask, sensor_mask)

    def of_head(self, head: int, heads: int) -> Form:
        q, k = (one_head(x, head, heads) for x in (self.q, self.k))
        return dataclasses.replace(self, q=q, k=k)

    def with_self_loops(self) -> Form:
        kept = self.self_loops and (self.within is None or tables.loops(self.within.laid))
        return self if kept else looped(self)

    def candidates(self) -> float | Tensor:
        if self.within is not None:
            return self.among().degrees(self.home, torch.float32)[0][..., None].clamp(min=1)
        if self.sensor_mask is None:
            return self.sensors
        return self.sensor_mask.sum(-1)[:, None, None, None].clamp(min=1)

    def among(self) -> Blocks:
        """`within`, without the edges of padding."""
        assert self.within is not None
        return self.within.with_masks(self.update_mask, self.sensor_mask)

    def in_blocks(
        self, work: Callable[..., Tensor], tensors: Sequence[Tensor], size: int
    ) -> Tensor:
        """`recomputing.in_blocks` of `work(form, *tensors)`, with each block's part of the form."""
        masks = [mask[:, None] for mask in (self.update_mask, self.sensor_mask) if mask is not None]

        def block(q: Tensor, k: Tensor, *rest: Tensor) -> Tensor:
            update_mask = None if self.update_mask is None else rest[len(tensors)][:, 0]
            sensor_mask = None if self.sensor_mask is None else rest[-1][:, 0]
            part = dataclasses.replace(
                self, q=q, k=k, update_mask=update_mask, sensor_mask=sensor_mask
            )
            return work(part, *rest[: len(tensors)])

        return in_blocks(block, [self.q, self.k, *tensors, *masks], size)

    def degrees(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        def of_part(part: Ranked) -> Tensor:
            return torch.cat(Form.degrees(part, device, dtype), dim=-1)

        found = self.in_blocks(of_part, [], self.updates * self.sensors)
        return found[..., : self.updates], found[..., self.updates :]

    def matrices(self, device: torch.device) -> Matrices:
        self.check_dense()
        with no_autocast(device):
            q, k = (
                zeroed(widened(self.q), self.update_mask),
                zeroed(widened(self.k), self.sensor_mask),
            )
            logits = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
            allowed = None if self.plain else self._allowed()
            exists = self._select(logits.detach(), allowed)
            weights = None
            if not self.binary:
                count = self.sensors if allowed is None else allowed.sum(-1, keepdim=True)
                weights = self._symmetrized(
                    torch.where(exists, count * masked_softmax(logits, allowed), 0)
                )
            exists = self._symmetrized(exists)
            exists = exists if allowed is None else exists & allowed
            return Matrices(exists, self._calibrated(weights, logits))

    def _allowed(self) -> Tensor:
        """The pairs that may become edges."""
        if self.within is not None:
            return self.among().matrices(self.home).exists
        shape = (self.updates, self.sensors)
        return self.without_padding(torch.ones(shape, dtype=torch.bool, device=self.home))

    def _select(self, logits: Tensor, allowed: Tensor | None) -> Tensor:
        sensor = torch.arange(self.sensors, device=logits.device)
        update = torch.arange(self.updates, device=logits.device)[:, None]
        most = picks(self.amount, self.sensors)
        if allowed is None:
            chosen = top(logits, most, most)
        else:
            leader = (sensor < self.global_tokens) | (update < self.global_tokens)
            candidate = allowed & ~leader
            count = picks_of_each(self.amount, candidate.sum(-1, keepdim=True), self.sensors)
            chosen = top(logits.masked_fill(~candidate, -math.inf), count, most)
            chosen = chosen & candidate | leader
        if self.self_loops:
            chosen = chosen | (sensor == update)
        return chosen if allowed is None else chosen & allowed

    def _symmetrized(self, matrix: Tensor) -> Tensor:
        if self.symmetrize == "none":
            return matrix
        mirror = matrix.transpose(-2, -1)
        boolean = matrix.dtype == torch.bool
        if self.symmetrize == "all":
            return matrix | mirror if boolean else torch.maximum(matrix, mirror)
        node = torch.arange(self.updates, device=matrix.device)
        kept = node[:, None] <= node if self.symmetrize == "upper" else node[:, None] >= node
        return kept & matrix | ~kept & mirror if boolean else torch.where(kept, matrix, mirror)

    def _calibrated(self, weights: Tensor | None, logits: Tensor) -> Tensor | None:
        if self.calibration is not None:
            leaders = (self.global_tokens, 0, self.global_tokens, 0)
            shift, gain = (table.to(logits.dtype) for table in self.calibration)
            shifted = F.pad(shift, leaders) + (1.0 if weights is None else weights)
            weights = shifted * F.pad(gain, leaders, value=1.0)
        return None if weights is None else weights.clamp(min=MIN_WEIGHT)
