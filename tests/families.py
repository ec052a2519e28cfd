"""Every text family of transformers, small and random: `graphattn` against eager attention.

python tests/families.py [MODEL_TYPE...]
"""

import collections
import copy
import inspect
import re
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import graphattn.transformers  # noqa: F401
from graphattn.errors import InputError
from graphattn.fronts.transformers import attention

TOKENS, MOST_PARAMETERS = 80, 50e6
SMALL = {
    128: "n_positions",
    99: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size mamba_d_ssm",
    48: """intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size shared_intermediate_size dense_intermediate_size""",
    16: """head_dim d_kv v_head_dim kv_lora_rank q_lora_rank qk_head_dim global_head_dim kv_channels
        swa_head_dim hidden_size_per_layer_input mamba_d_state mamba_chunk_size""",
    12: "sliding_window local_attention attention_chunk_size sliding_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_n_heads rotary_dim",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads num_local_experts
        decoder_attention_heads num_experts n_routed_experts moe_num_experts""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk num_hidden_layers n_layer n_layers
        num_layers encoder_layers decoder_layers num_decoder_layers depth attn_layer_period""",
    1: "n_group topk_group first_k_dense_replace n_shared_experts attn_layer_offset",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
NEEDED = "vocab_size head_dim sliding_window num_experts_per_tok n_routed_experts n_shared_experts"
NEEDED += " num_key_value_heads"
DERIVED = "per_layer_config", "out_features", "out_indices", "mamba_d_head"


def shrunk(settings):
    """A configuration's dictionary with small sizes, and two layers of different kinds."""
    depth, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == depth and depth > 2:
            value = [value[0], next((own for own in value if own != value[0]), value[0])]
        elif str(name).endswith("token_id") and type(value) is int:
            value = min(value, 2)
        elif name == "max_position_embeddings" and type(value) is int and value > 0:
            value = max(value, 128)
        elif name in SIZES and (value or name in NEEDED.split()) and not isinstance(value, list):
            value = SIZES[name]
        if name not in DERIVED:
            small[name] = value
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in small else {})
    if "attn_layer_indices" in small:
        small["attn_layer_indices"] = [1]
    rope = small.get("rope_parameters") or {}
    if "mrope_section" in rope or re.search(
        r"_vl_|glm(4v|_ocr|_image)", small.get("model_type", "")
    ):
        turned = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [turned // 4, turned // 4, turned - turned // 4 * 2]
    if small.get("pad_token_id", 0) is None:
        small["pad_token_id"] = 0
    return small


def small_config(model_type, **options):
    stock = transformers.AutoConfig.for_model(model_type)
    return type(stock).from_dict(shrunk(stock.to_dict()) | options)


def small_model(config, implementation, auto=transformers.AutoModel):
    """With the same weights for each implementation, and large enough for attention to show."""
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "sink" in name:
            parameter.data.normal_(std=0.15)
    return model.float().eval()


def batch(config, side):
    """Two rows of tokens, the second with padding on that side, if any."""
    ids = torch.randint(3, 99, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    real = torch.ones_like(ids)
    real[1, {"left": slice(23), "right": slice(-23, None), None: slice(0)}[side]] = 0
    inputs = {"input_ids": ids, "attention_mask": real}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    return inputs


def results(model, inputs):
    """The real tokens' outputs, and the gradients that they give the parameters."""
    out = model(**inputs)[0]
    if out.ndim == 3 and not model.config.is_encoder_decoder:
        out = out[inputs["attention_mask"].bool()]
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = torch.autograd.grad(out.sin().sum(), learned, allow_unused=True)
    return out, torch.cat([own.flatten() for own in found if own is not None])


def text_families():
    """Those that read tokens. Of one that also reads images or sound, the part for text."""
    for model_type in MODEL_MAPPING_NAMES:
        config = transformers.CONFIG_MAPPING[model_type]
        kind = getattr(transformers, str(MODEL_MAPPING_NAMES[model_type]), None)
        real = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        real = real and model_type != "vits"  # with random weights, it speaks without end
        if real and "text_config" not in config.sub_configs:
            arguments = inspect.signature(kind.forward).parameters
            if kind.main_input_name == "input_ids" and "input_ids" in arguments:
                yield model_type


def verdict(model_type, dtype=torch.float32):
    try:
        config = small_config(model_type)
        with torch.device("meta"):
            probe = transformers.AutoModel.from_config(copy.deepcopy(config))
        assert probe.num_parameters() < MOST_PARAMETERS, "too large"
        eager = small_model(config, "eager").to(dtype)
        batches = [batch(config, side) for side in (None, "left", "right")]
        expected = [results(eager, inputs) for inputs in batches]
        assert all(own.isfinite().all() for each in expected for own in each), "not finite"
    except Exception as error:  # the generic sizes or inputs do not suit it
        return "untested", repr(error)

    calls = []

    def counted(*args, **named):
        calls.append(1)
        return attention.attend(*args, **named)

    transformers.AttentionInterface.register("graphattn", counted)
    try:
        ours, errors = small_model(config, "graphattn").to(dtype), []
        for least in (10**6, 0):  # as a short input, and as a long one
            attention.LEAST_QUERIES = attention.LEAST_PAIRS = least
            for inputs, targets in zip(batches, expected, strict=True):
                for found, target in zip(results(ours, inputs), targets, strict=True):
                    errors.append((found - target).detach().norm() / target.detach().norm())
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "fails", repr(error)
    if not (worst := float(torch.stack(errors).max())) < 1e-3:
        if dtype == torch.float32:  # some random models magnify its rounding
            return verdict(model_type, torch.float64)
        return "WRONG", f"{worst:.1e}"
    return "agrees" if calls else "runs its own attention", ""


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for model_type in sys.argv[1:] or text_families():
        outcome, detail = verdict(model_type)
        counts[outcome] += 1
        print(f"{model_type}: {outcome} {detail[:150]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
