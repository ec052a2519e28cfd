"""A published text model on `attn_implementation="graphattn"`, against its default attention."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphattn.bench.contest import OURS, Contest, Contestant, Setup, Table
from graphattn.errors import InputError
from graphattn.support.timing import seconds_of
from graphattn.vision.models.foreign import fetching

try:
    import transformers

    from graphattn.fronts.conversion.transformers_models import text_models
    from graphattn.fronts.transformers.attention import attend
    from graphattn.fronts.transformers.masks import make_mask
except ImportError:
    raise InputError("hf/ models need it: pip install 'graphattn[transformers]'") from None

NEW_TOKENS = 32
ONE_PASS_FROM = 4096
"""From so many tokens on, the forward pass that checks the results is the one that is timed."""
_ROUNDING = 0.5
"""bfloat16 moves a deep model's outputs by up to 0.18 and its gradients by up to 0.47 from those of
float32, with its default attention too. So only float32 checks closely."""
_WARM_UP_TOKENS = 1024
_CLOCKED = "graphattn, clocked"


def table(target: str, setup: Setup) -> Table:
    setup.takes(target, "tokens", "batch", "train")
    if setup.backend != "auto":
        raise InputError(f"--backend does not apply to {target}; leave it out")
    default = _load(target, setup.dtype).to(setup.device)
    rows: dict[str, Callable[[], Contest]] = {}
    for tokens in setup.tokens:
        most = getattr(default.config, "max_position_embeddings", tokens)
        if tokens > most:
            raise InputError(f"{target} takes at most {most:,} tokens, got {tokens:,}")
        rows[f"{tokens:,} tokens"] = functools.partial(_reading, target, default, tokens, setup)
        if default.can_generate():
            name = f"{NEW_TOKENS} new tokens after {tokens:,}"
            rows[name] = functools.partial(_generating, target, default, tokens, setup)
    return rows


def _load(target: str, dtype: torch.dtype) -> Any:
    """With its head if that generates text."""
    name = target.removeprefix("hf/")
    with fetching(target):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        causal = any(own.endswith("ForCausalLM") for own in config.architectures or ())
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        model = auto.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    if not text_models(model) or model.main_input_name != "input_ids":
        raise InputError(f"{target} takes no text, so --tokens does not apply to it")
    return model.eval()


def _reading(target: str, default: Any, tokens: int, setup: Setup) -> Contest:
    spent = {"attention": 0.0, "pass": 0.0}

    def clocked(*args: Any, **named: Any) -> Any:
        out = []
        spent["attention"] += seconds_of(lambda: out.append(attend(*args, **named)), setup.device)
        return out[0]

    transformers.AttentionInterface.register(_CLOCKED, clocked)
    transformers.AttentionMaskInterface.register(_CLOCKED, make_mask)
    ours, clocking = _twin(default, OURS), _twin(default, _CLOCKED)
    # The first backward pass would also pay for the memory that all later ones reuse.
    rounds = 3 if tokens < ONE_PASS_FROM else int(setup.train)
    ids, one_pass = _random_tokens(default, tokens, setup), rounds == 0

    def read(model: Any, ids: Tensor = ids) -> Tensor:
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        states: Tensor = body(input_ids=ids)[0]
        return states

    def read_clocked() -> Tensor:
        out = []
        spent["attention"] = 0.0
        spent["pass"] = seconds_of(lambda: out.append(read(clocking)), setup.device)
        return out[0]

    def share() -> str:
        if not one_pass:
            with torch.no_grad():
                read_clocked()
        return f"attention is {spent['attention'] / spent['pass']:.0%} of its forward pass"

    leaves = None
    if setup.train:
        read(ours, ids[:, :_WARM_UP_TOKENS]).sum().backward()
        leaves = [weight for weight in default.parameters() if weight.grad is not None]
        default.zero_grad()
    elif one_pass:
        with torch.no_grad():
            read(ours, ids[:, :_WARM_UP_TOKENS])

    forward = read_clocked if one_pass else functools.partial(read, ours)
    contestants = [Contestant(OURS, forward, leaves, remark=share)]
    title, name = f"{target}, {tokens:,} tokens", default.config._attn_implementation
    scores = len(ids) * default.config.num_attention_heads * tokens**2 * setup.dtype.itemsize
    if name == "eager" and 3 * scores > _memory(setup.device):  # it holds three at once
        title += f"; eager attention is left out, as one layer's scores take {scores / 1e9:.0f} GB"
    else:
        contestants.append(Contestant(name, functools.partial(read, default), leaves))
    return Contest(title, contestants, 1e-3, rounds=rounds, memory=False, half_tolerance=_ROUNDING)


def _generating(target: str, default: Any, tokens: int, setup: Setup) -> Contest:
    ids = _random_tokens(default, tokens, setup)

    def generate(model: Any) -> Tensor:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        real = torch.ones_like(ids)
        out: Tensor = model.generate(ids, attention_mask=real, do_sample=False, **lengths)
        return out

    models = {OURS: _twin(default, OURS), default.config._attn_implementation: default}
    exact = setup.dtype == torch.float32  # in half precision, rounding alone changes a token
    contestants = [
        Contestant(name, functools.partial(generate, model), same_result=exact or name == OURS)
        for name, model in models.items()
    ]
    title = f"{target}, {NEW_TOKENS} new tokens after {tokens:,}"
    return Contest(title, contestants, rounds=3, memory=False)


def _twin(model: Any, implementation: str) -> Any:
    """With the same weights, not a copy of them."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in twin.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = implementation
    return twin


def _random_tokens(model: Any, tokens: int, setup: Setup) -> Tensor:
    return torch.randint(model.config.vocab_size, (setup.batch or 1, tokens), device=setup.device)


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    known = hasattr(os, "sysconf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if known else float("inf")
