import peft
import pytest
import torch
import transformers as hf
from families import TOKENS, batch, results, small_config, small_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

import graphattn as ga
import graphattn.transformers
from graphattn.errors import InputError
from graphattn.fronts.transformers import attention

HYBRID = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "bert": {},
    "modernbert": {},  # two-sided windows
    "openai_privacy_filter": {},  # with sinks
    "llama": {},  # grouped heads
    "gpt2": {},
    "mistral": {},  # causal windows
    "qwen3": HYBRID | {"use_sliding_window": True},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gpt_oss": {},
    "llama4_text": {"moe_layers": []},  # chunks
    "doge": {},  # it makes its own mask from the model's
    "t5": {},  # a position bias, and cross-attention
    "bart": {},
}


@pytest.fixture
def long(monkeypatch):
    """Any input of several tokens is taken for a long one."""
    monkeypatch.setattr(attention, "LEAST_QUERIES", 2)
    monkeypatch.setattr(attention, "LEAST_PAIRS", 0)


def pair(family, auto=hf.AutoModel, **options):
    config = small_config(family, **FAMILIES.get(family, {}) | options)
    return small_model(config, "graphattn", auto), small_model(config, "eager", auto)


def agree(actual, expected, tolerance=1e-4):
    for own, target in zip(actual, expected, strict=True):
        assert (own - target).norm() <= tolerance * target.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_those_of_eager_attention(family, request):
    ours, eager = pair(family)
    batches = [batch(ours.config, side) for side in (None, "left", "right")]
    expected = [results(eager, inputs) for inputs in batches]
    with ga.record_paths() as short:
        agree(results(ours, batches[1]), expected[1])
    request.getfixturevalue("long")
    with ga.record_paths() as taken:
        for inputs, targets in zip(batches, expected, strict=True):
            agree(results(ours, inputs), targets)
    assert not short
    assert taken or family in ("bert", "bart", "doge")  # SDPA is as fast on their masks


@pytest.mark.parametrize("family", ["mistral", "openai_privacy_filter"])
def test_no_tensor_grows_with_the_square_of_the_tokens(family):
    ours, _ = pair(family, num_hidden_layers=1, layer_types=None)
    ids, real = torch.randint(3, 99, (1, 4096)), (torch.arange(4096) < 4000)[None]
    with torch.profiler.profile(profile_memory=True) as profile:
        ours(ids, attention_mask=real)[0].sum().backward()
    assert 4096 < max(event.self_cpu_memory_usage for event in profile.events()) < 4096**2 / 2


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("family", ["mistral", "llama", "modernbert"])
@torch.no_grad()
def test_packed_sequences_are_as_if_apart(family):
    ours, eager = pair(family)
    ids, lengths = batch(ours.config, None)["input_ids"][:1], [30, 9, 41]
    expected = torch.cat([eager(own)[0] for own in ids.split(lengths, 1)], 1)
    places = torch.cat([torch.arange(length) for length in lengths])[None]
    bounds = torch.tensor([0, 30, 39, 80], dtype=torch.int32)
    agree(ours(ids, position_ids=places, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)[0], expected)
    if family != "modernbert":
        agree(ours(ids, position_ids=places, use_cache=False)[0], expected)
    with pytest.raises(InputError, match="got 39 marked tokens"):
        ours(ids, cu_seq_lens_q=bounds[:3])


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_users_own_mask_holds(family):
    ours, eager = pair(family)
    ids = batch(ours.config, None)["input_ids"]
    seen = (torch.rand(2, 1, TOKENS, TOKENS) < 0.3) | torch.eye(TOKENS, dtype=torch.bool)
    removed = torch.where(seen, 0, torch.finfo(torch.float32).min)
    agree(ours(ids, attention_mask=seen)[0], eager(ids, attention_mask=removed)[0])
    learned = (removed + torch.randn(2, 4, TOKENS, TOKENS)).requires_grad_()
    outputs = [model(ids, attention_mask=learned)[0] for model in (ours, eager)]
    agree(*((out, *torch.autograd.grad(out.sin().sum(), learned)) for out in outputs))


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("cache", ["dynamic", "static", None])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "llama4_text", "t5"])
def test_generation_is_that_of_eager_attention(family, cache):
    auto = hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM
    ours, eager = pair(family, auto, decoder_start_token_id=0)
    inputs = batch(ours.config, "left")
    inputs.pop("decoder_input_ids", None)
    options = {"cache_implementation": cache} if cache else {"use_cache": False}
    options |= {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    if cache and family != "t5":
        options["prefill_chunk_size"] = 50
    options |= {"output_logits": True, "return_dict_in_generate": True}
    agree(*(model.generate(**inputs, **options).logits for model in (ours, eager)))


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_trains_with_checkpoints_and_lora(reentrant):
    found = []
    for model in pair("gpt_oss"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(model, config).train()
        inputs = batch(model.config, "right")
        tuned(**inputs)[0].sin().sum().backward()
        found.append([weight.grad for weight in tuned.parameters() if weight.requires_grad])
    agree(*found)


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
@torch.no_grad()
def test_dropout_acts_in_training_only_and_keeps_the_mean(family):
    ours, _ = pair(family, attention_dropout=0.3)
    outputs, ids = [], batch(ours.config, None)["input_ids"][:1]
    ours.layers[0].self_attn.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    ours(ids)
    ours.train()(ids.expand(64, -1))
    exact, dropped = outputs
    assert (dropped[0] - exact[0]).norm() > 0.2 * exact.norm()
    agree([dropped.mean(0)], [exact[0]], tolerance=0.12)


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("family", ["modernbert", "gemma2", "openai_privacy_filter"])
@torch.no_grad()
def test_bfloat16_is_as_close_as_eager_attention_is(family):
    ours, eager = pair(family, num_experts_per_tok=4)  # so that rounding picks no other expert
    inputs = batch(ours.config, "right")
    real = inputs["attention_mask"].bool()
    exact = eager(**inputs)[0][real]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = ours(**inputs)[0][real]
    out, rival = (model.bfloat16()(**inputs)[0][real] for model in (ours, eager))
    assert out.dtype == torch.bfloat16
    assert max((own - exact).norm() for own in (out, mixed)) < 1.5 * (rival - exact).norm()


@pytest.mark.parametrize("family", ["modernbert", "gpt_oss", "t5"])
def test_the_attention_weights_are_those_of_eager_attention(family):
    inputs = batch(small_config(family), None)
    outputs = [model(**inputs, output_attentions=True) for model in pair(family)]
    agree(*(out.decoder_attentions if family == "t5" else out.attentions for out in outputs))


def test_an_unknown_keyword_is_refused_by_name():
    ours, _ = pair("llama")
    with pytest.raises(InputError, match="LlamaAttention passes the keyword 'alibi_slopes'"):
        ours(torch.tensor([[3, 4]]), alibi_slopes=torch.ones(4))


@pytest.mark.usefixtures("long")
def test_a_mask_that_a_model_changes_is_the_changed_one():
    def blind(layer, args, named):
        named["attention_mask"][..., 1::2] = torch.finfo(torch.float32).min

    both, outputs = pair("llama"), []
    for model in both:
        model.layers[0].register_forward_pre_hook(blind, with_kwargs=True)
        outputs.append(model(**batch(model.config, None))[0])
    agree(*outputs)


@pytest.mark.parametrize("family", ["modernbert", "t5"])
def test_convert_makes_a_copy_with_the_same_results(family, long):
    _, eager = pair(family)
    inputs = batch(eager.config, "right")
    converted = ga.convert(torch.nn.Sequential(eager))[0]
    with ga.record_paths() as taken:
        agree(results(converted, inputs), results(eager, inputs))
    assert taken
    assert eager.config._attn_implementation == "eager"


@torch.no_grad()
def test_routing_reaches_only_the_layers_that_see_everything():
    _, eager = pair("modernbert")
    inputs = batch(eager.config, "right")
    exact = eager(**inputs)[0]
    assert eager.config.layer_types == ["full_attention", "sliding_attention"]
    agree(ga.convert(eager, ga.Routed(16), layers=1)(**inputs)[0][:1], exact[:1])
    routed = ga.convert(eager, ga.Routed(16))
    assert 1e-3 < (routed(**inputs)[0] - exact)[0].norm() / exact[0].norm() < 0.5
    real = routed(**inputs)[0][1, :-23]
    inputs["input_ids"][1, -23:] = 5
    assert_close(routed(**inputs)[0][1, :-23], real)

    for family, mask in (("llama", None), ("modernbert", torch.ones(2, 1, TOKENS, TOKENS).triu())):
        _, eager = pair(family)
        outputs = [
            model(inputs["input_ids"], attention_mask=mask)[0]
            for model in (ga.convert(eager, ga.Routed(16)), eager)
        ]
        agree(*outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"graph": "window(3)"}, "can only be Routed"), ({"layers": 0}, "converted whole")],
)
def test_what_convert_refuses(options, message):
    with pytest.raises(InputError, match=message):
        ga.convert(pair("bert")[1], **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["bert", "mistral"])
def test_a_trace_is_refused(family):
    ids = torch.ones(1, 9, dtype=torch.long)
    with pytest.raises(InputError, match=r"torch\.jit\.trace is not supported"):
        torch.jit.trace(pair(family)[0], (ids, ids), strict=False)


@pytest.mark.parametrize("family", ["bloom", "mpt", "git"])
def test_a_model_without_the_interface_is_refused_by_name(family):
    config, message = small_config(family), "Model does not use transformers' attention interface"
    with pytest.raises(InputError, match=message):
        small_model(config, "graphattn")
    with pytest.raises(InputError, match=message):
        ga.convert(small_model(config, "eager"))


@pytest.mark.usefixtures("long")
def test_pipelines_and_sentence_transformers_take_the_name(tmp_path):
    words = Tokenizer(models.WordLevel({str(number): number for number in range(99)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="2")
    tokenizer.save_pretrained(tmp_path)
    pair("modernbert")[1].save_pretrained(tmp_path)
    texts = [" ".join(map(str, range(3, stop))) for stop in (60, 40)]
    sentence_transformers = pytest.importorskip("sentence_transformers")

    def features(name):
        options = {"model_kwargs": {"attn_implementation": name}, "device": "cpu"}
        extract = hf.pipeline("feature-extraction", str(tmp_path), **options)
        encoder = sentence_transformers.SentenceTransformer(str(tmp_path), **options)
        return torch.tensor(extract(texts[0])), encoder.encode(texts, convert_to_tensor=True)

    with ga.record_paths() as taken:
        agree(features("graphattn"), features("eager"))
    assert len(taken) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("family", ["modernbert", "gemma2"])
@torch.no_grad()
def test_a_compiled_model_or_layer_agrees(family, whole):
    ours, eager = pair(family)
    inputs = batch(ours.config, "right")
    torch.compiler.reset()
    for module in [ours] if whole else ours.layers:
        module.compile(backend="aot_eager", fullgraph=whole)
    agree(ours(**inputs)[0][:, :-23], eager(**inputs)[0][:, :-23])
