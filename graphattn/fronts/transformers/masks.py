"""transformers' masks as rules, so that no queries×keys matrix is built unless a model reads it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from transformers import masking_utils as hf

from graphattn.core.graphs.graph import Graph
from graphattn.core.scores.tracing import trace_mask
from graphattn.core.tensors.private import as_subclass
from graphattn.errors import InputError

Made = TypeVar("Made")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The arguments of transformers' mask interface, and what all layers share of them."""

    batch_size: int
    q_length: int
    kv_length: int
    device: torch.device
    q_offset: int | Tensor = 0
    kv_offset: int = 0
    mask_function: Callable[..., Tensor] = hf.causal_mask_function
    attention_mask: Tensor | None = None
    """`(batch, all tokens so far)`, False for padding."""
    dtype: torch.dtype = torch.float32
    local_size: int | None = None
    allow_is_causal_skip: bool = True
    allow_is_bidirectional_skip: bool = False
    use_vmap: bool = False
    made: dict[object, Any] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch_size, 1, self.q_length, self.kv_length

    @property
    def is_full(self) -> bool:
        """Whether every query sees every key that is not padding."""
        return self.mask_function is hf.bidirectional_mask_function

    def padding(self) -> Tensor | None:
        """`(batch, keys)`, False for padding."""
        real: Tensor | None = hf.prepare_padding_mask(
            self.attention_mask, self.kv_length, self.kv_offset
        )
        return None if real is None else real[:, self.kv_offset : self.kv_offset + self.kv_length]

    def additive(self) -> Tensor | None:
        """The mask that eager attention would get, which every model understands."""
        if self.is_full and self.allow_is_bidirectional_skip and self.attention_mask is None:
            return None  # transformers would export a matrix of zeros, which rules out routing
        if not self.is_full or (real := self.padding()) is None:
            mask: Tensor | None = hf.eager_mask(**self._arguments())
            return mask
        zeros = torch.zeros(real.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill(~real, torch.finfo(self.dtype).min)[:, None, None].expand(
            self.shape
        )

    def for_sdpa(self) -> Tensor | None:
        """Booleans, or None if `is_causal=allow_is_causal_skip` says it all."""
        return self._once("sdpa", self._for_sdpa)

    def needs_no_matrix(self) -> bool:
        """Whether `for_sdpa()` is None, without making it."""
        stand_in = {"mask_function": lambda b, h, query, key: key >= 0, "use_vmap": False}
        return self._once("plain", lambda: hf.sdpa_mask(**self._arguments() | stand_in) is None)

    def graph(self) -> Graph:
        return self._once("graph", self._graph)

    def _once(self, name: object, make: Callable[[], Made]) -> Made:
        if name not in self.made:
            self.made[name] = make()
        made: Made = self.made[name]
        return made

    def _for_sdpa(self) -> Tensor | None:
        if self.is_full:
            real = self.padding()
            return None if real is None or real.all() else real[:, None, None]
        mask: Tensor | None = hf.sdpa_mask(**self._arguments())
        return mask

    def _graph(self) -> Graph:
        if (reach := self._reach()) is not None:
            own = torch.arange(self.q_length, device=self.device) + self.q_offset - self.kv_offset
            graph = Graph.from_ranges(own - reach[0], own + reach[1] + 1, self.kv_length)
        else:
            offsets = int(self.q_offset), self.kv_offset
            mask_mod = hf.add_offsets_to_mask_function(self.mask_function, *offsets)
            sizes = self.kv_length, self.q_length
            graph = Graph.from_mask(mask_mod, sizes, batch=self.batch_size)
        real = self.padding()
        return graph if real is None or real.all() else graph.masked(None, real)

    def _reach(self) -> tuple[int, int] | None:
        """How far back and ahead a query sees, if the mask takes the very steps of a known one.

        Any other is evaluated on every pair.
        """
        far, window = 2**40, self.local_size or 1
        known = {
            (far, far): hf.bidirectional_mask_function,
            (far, 0): hf.causal_mask_function,
            (window - 1, 0): hf.sliding_window_causal_mask_function(window),
            (window, window): hf.sliding_window_bidirectional_mask_function(window),
        }
        own = trace_mask(self.mask_function)
        for reach, function in known.items():
            other = trace_mask(function)
            if (own.text, own.numbers) == (other.text, other.numbers):
                return reach
        return None

    def packed(self, q_bounds: Tensor, k_bounds: Tensor | None) -> "Rule":
        """This rule within each of the sequences that `cu_seq_lens_q` and `cu_seq_lens_k` mark."""
        bounds = tuple(q_bounds.tolist())
        same = k_bounds is None or tuple(k_bounds.tolist()) == bounds
        if not same or self.shape != (1, 1, bounds[-1], bounds[-1]):
            raise InputError(
                "cu_seq_lens_q and cu_seq_lens_k must both mark the sequences of one row, "
                f"got {bounds[-1]:,} marked tokens for a mask of shape {self.shape}"
            )
        return self._once(bounds, lambda: self._within(q_bounds))

    def _within(self, bounds: Tensor) -> "Rule":
        tokens = torch.arange(self.q_length, device=self.device)
        sequence = torch.bucketize(tokens, bounds.to(tokens), right=True)[None]
        within = hf.and_masks(self.mask_function, hf.packed_sequence_mask_function(sequence))
        skips: dict[str, Any] = {
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return Rule(**self._arguments() | skips | {"mask_function": within})

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARGUMENTS}


_ARGUMENTS = frozenset(own.name for own in fields(Rule) if own.init)


class LazyMask(Tensor):
    """It acts as the additive mask, which is built if anything but attention touches it."""

    rule: Rule
    built: Tensor | None = None

    @staticmethod
    def of(rule: Rule) -> "LazyMask":
        nothing = torch.full((), math.nan, dtype=rule.dtype, device=rule.device)
        mask: LazyMask = as_subclass(nothing.expand(rule.shape), LazyMask)
        mask.rule = rule
        return mask

    def build(self) -> Tensor:
        if self.built is None:
            additive = replace(self.rule, allow_is_bidirectional_skip=False).additive()
            assert additive is not None
            self.built = additive.contiguous()
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COPIES:
            return args[0]
        if func.__name__ in _MAY_READ_NO_VALUES:
            result = super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
            if result is args[0] or not isinstance(result, Tensor):
                return result
        args, kwargs = map_aggregate((args, kwargs), _built)
        return func(*args, **kwargs)


def _built(argument: Any) -> Any:
    return argument.build() if isinstance(argument, LazyMask) else argument


_COPIES = {Tensor.contiguous, Tensor.detach}
_MAY_READ_NO_VALUES = {
    *("__get__", "__set__", "to", "size", "dim", "numel", "is_floating_point"),
    *("stride", "storage_offset", "is_contiguous", "_is_view", "untyped_storage"),  # for a compiler
}


def make_mask(*, config: object = None, **arguments: Any) -> Tensor | None:
    """The function for transformers' `AttentionMaskInterface`. A compiler gets ordinary masks."""
    if any(name not in _ARGUMENTS for name in arguments):  # its own function knows what they do
        mask: Tensor | None = hf.eager_mask(config=config, **arguments)
        return mask
    if isinstance(offset := arguments.get("q_offset"), Tensor):
        arguments["q_offset"] = offset.clone()  # a static cache advances its own in place
    rule = Rule(**arguments)
    # transformers forbids the skip for the one new token of a step that it is going to compile.
    compiled = rule.q_length == 1 and not rule.allow_is_causal_skip
    if compiled or torch.compiler.is_compiling():
        return rule.additive()
    if rule.is_full and rule.allow_is_bidirectional_skip and rule.for_sdpa() is None:
        return None
    return LazyMask.of(rule)
