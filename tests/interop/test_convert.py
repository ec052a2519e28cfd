import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import peft
import pytest
import timm
import torch
import transformers as hf
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch.testing import assert_close

import graphattn as ga
from graphattn.errors import InputError
from graphattn.fronts.conversion.convert import apply_conversion, conversion_of
from graphattn.fronts.conversion.transformers_models import SAVED_NAME
from graphattn.patterns import causal, neighbourhood, window

GRID = (5, 9)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SMALL |= {"intermediate_size": 32, "image_size": 16}
PADDING = (torch.arange(46) % 4 != 3).expand(2, -1)


def from_timm(name="test_vit", **options):
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16}
    return lively(timm.create_model(name, dynamic_img_size=True, **sizes | options))


def from_transformers(name="Dinov2", **options):
    config = getattr(hf, f"{name}Config")(**SMALL | options)
    return lively(getattr(hf, f"{name}Model")(config))


def lively(model):
    """With weights large enough that who hears whom shows in the output."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model.eval()


def images(grid=GRID, batch=2):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, 3, 4 * grid[0], 4 * grid[1], generator=generator)


def tokens(model, x, mask=None):
    if not isinstance(model, hf.PreTrainedModel):
        return model.forward_features(x, **({} if mask is None else {"attn_mask": mask}))
    options = {} if mask is None else {"attention_mask": mask}
    if not model.config.model_type.startswith("dino"):
        options["interpolate_pos_encoding"] = True
    return model(x, **options).last_hidden_state


def window_mask(grid, leaders, size=3):
    """Who hears whom under `window(size)`, worked out without graphattn."""
    tile = [(row // size, column // size) for row in range(grid[0]) for column in range(grid[1])]
    tile = [None] * leaders + tile
    return torch.tensor([[a is None or b is None or a == b for b in tile] for a in tile])


def agree(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


MODELS = {  # with the number of tokens before the grid's
    "timm": (from_timm, 1),
    "timm registers": (lambda: from_timm(reg_tokens=3, qk_norm=True), 4),
    "timm no class token": (lambda: from_timm(class_token=False, global_pool="avg"), 0),
    "timm distilled": (lambda: from_timm("deit_tiny_distilled_patch16_224"), 2),
    "timm eva": (lambda: from_timm("eva02_tiny_patch14_224"), 1),
    "timm rope": (lambda: from_timm("vit_pe_spatial_tiny_patch16_512"), 1),
    "ViT": (lambda: from_transformers("ViT"), 1),
    "DeiT": (lambda: from_transformers("DeiT"), 2),
    "MSN": (lambda: from_transformers("ViTMSN"), 1),
    "DINOv2": (from_transformers, 1),
    "registers": (lambda: from_transformers("Dinov2WithRegisters", num_register_tokens=3), 4),
    "DINOv3": (lambda: from_transformers("DINOv3ViT", num_register_tokens=2), 3),
    "I-JEPA": (lambda: from_transformers("IJepa"), 0),
    "CLIP": (lambda: from_transformers("CLIPVision"), 1),
    "SigLIP": (lambda: from_transformers("SiglipVision"), 0),
}


@pytest.fixture(params=[from_timm, from_transformers])
def model(request):
    return request.param()


@pytest.mark.parametrize("name", MODELS)
def test_a_covering_window_is_the_original_and_a_small_one_keeps_leaders_global(name):
    make, leaders = MODELS[name]
    model, x = make(), images()
    before, state = tokens(model, x), copy.deepcopy(model.state_dict())
    assert torch.equal(tokens(ga.convert(model, graph=window(9)), x), before)
    agree(tokens(ga.convert(model, graph=window(9), backend="numba"), x), before)

    local = ga.convert(model, graph=window(3))
    assert not torch.allclose(tokens(local, x), before, atol=1e-3)
    assert list(local.state_dict()) == list(state)
    assert_close(local.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(tokens(model, x), before)
    allowed = window_mask(GRID, leaders)[None, None]
    agree(tokens(local, x), masked_by_force(model, x, allowed))


def masked_by_force(model, x, allowed):
    """The original's output when each of its attention calls gets `allowed` as its mask."""
    ordinary = torch.nn.functional.scaled_dot_product_attention

    def masked(q, k, v, **options):
        return ordinary(q, k, v, allowed, scale=options.get("scale"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", masked)
        return tokens(model, x)


def test_the_grid_follows_each_input_through_copies_and_pickles(model):
    local = ga.convert(model, graph="window(3)")
    tokens(local, images())
    torch.save(local, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(local), torch.load(file, weights_only=False), local):
        for grid in ((9, 5), (5, 9), (2, 7)):
            x = images(grid)
            agree(tokens(twin, x), masked_by_force(model, x, window_mask(grid, 1)[None, None]))


def test_a_large_kernel_that_cuts_the_grid_is_not_taken_for_a_covering_one():
    model, x = from_timm(), images()
    agree(ga.convert(model, window(8))(x), model(x, attn_mask=window_mask(GRID, 1, size=8)))


@pytest.mark.slow
def test_it_compiles_whole():
    local = ga.convert(from_timm(depth=1), graph=window(3))
    local.set_grad_checkpointing()
    compiled = torch.compile(local, fullgraph=True)
    for grid in ((5, 9), (9, 5)):
        outputs = compiled(images(grid)), local(images(grid))
        agree(*((out, torch.autograd.grad(out.sum(), local.cls_token)) for out in outputs))


def test_threads_each_keep_their_grid():
    model, both = from_timm(), Barrier(2, timeout=600)
    local = ga.convert(model, graph=window(3))
    inputs = [images((5, 9)), images((9, 5))]
    expected = [local(x) for x in inputs]

    def meet(module, inputs):
        both.wait()

    local.blocks[0].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        agree(list(pool.map(local, inputs)), expected)


def test_checkpointed_gradients_are_right_after_two_grids_of_as_many_cells(model):
    def gradients(net, run):
        outputs = [run(images(grid), grid) for grid in ((5, 9), (9, 5))]
        sum(out.sin().mean() for out in outputs).backward()
        return [parameter.grad for parameter in net.parameters() if parameter.grad is not None]

    local = ga.convert(model.train(), graph=window(3))
    switches = ("set_grad_checkpointing", "activation_checkpointing_enable")
    switches += ("gradient_checkpointing_enable",)
    next(getattr(local, name) for name in switches if hasattr(local, name))()
    norm, calls = next(m for name, m in local.named_modules() if name.endswith("norm2")), []
    norm.register_forward_pre_hook(lambda *_: calls.append(1))
    agree(
        gradients(local, lambda x, grid: tokens(local, x)),
        gradients(model, lambda x, grid: masked_by_force(model, x, window_mask(grid, 1))),
    )
    assert len(calls) == 4


@pytest.mark.parametrize("layers", [1, -1, [1], slice(1, None), range(1, 2)])
def test_only_the_chosen_layers_change(layers):
    model, x = from_transformers(), images()
    before = model(x, output_hidden_states=True).hidden_states
    after = ga.convert(model, window(3), layers)(x, output_hidden_states=True).hidden_states
    assert torch.equal(after[1], before[1])
    assert not torch.allclose(after[2], before[2], atol=1e-3)


def test_a_list_of_graphs_is_like_converting_layer_by_layer(model):
    twice = ga.convert(ga.convert(model, neighbourhood(3)), window(3), layers=0)
    agree(
        tokens(ga.convert(model, [window(3), neighbourhood(3)]), images()), tokens(twice, images())
    )


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_padding_mask_holds_in_converted_and_other_layers(implementation):
    model, x = from_transformers(attn_implementation=implementation), images()
    keep = torch.ones(2, 46, dtype=torch.long)
    keep[0, 7:30] = 0
    expected = tokens(model, x, keep)
    assert not torch.allclose(expected, tokens(model, x), atol=1e-3)
    for layers in (None, 0):
        agree(tokens(ga.convert(model, window(9), layers), x, keep), expected)
    # Were padding to use up picks, some of the 22 real patches would go unheard.
    agree(tokens(ga.convert(model, ga.TopK(22, symmetrize="none")), x, keep)[0], expected[0])


def test_any_mask_combines_with_the_graph():
    model, x, edges = from_timm(), images(), window_mask(GRID, 1)
    local = ga.convert(model, window(3))
    added = torch.randn(2, 2, 46, 46)
    agree(tokens(local, x, added), tokens(model, x, added.masked_fill(~edges, -torch.inf)))
    agree(local(x, is_causal=True), model(x, attn_mask=edges.tril()))
    assert local(x, attn_mask=~edges).isfinite().all()  # nobody hears anybody
    with pytest.raises(InputError, match=r"broadcast to \(2, 2, 46, 46\), got \(2, 46\)"):
        local(x, attn_mask=torch.ones(2, 46, dtype=torch.bool))


def test_top_k_hears_its_picks_and_the_class_token():
    model, x = from_transformers(), images()
    agree(tokens(ga.convert(model, ga.TopK(1.0)), x), tokens(model, x))
    sparse = ga.convert(model, ga.TopK(4, symmetrize="none", self_loops=False))
    weights = sparse(x, output_attentions=True).attentions[0]
    assert (weights[:, :, 0] > 0).all()
    assert ((weights[:, :, 1:] > 0).sum(-1) == 5).all()
    agree(weights.sum(-1), torch.ones(2, 2, 46))
    assert sparse(x).attentions is None


def clip():
    text = {key: SMALL[key] for key in SMALL if key not in ("patch_size", "image_size")}
    config = hf.CLIPConfig(text_config=text | {"vocab_size": 9}, vision_config=SMALL)
    return lively(hf.CLIPModel(config))


def clip_inputs():
    return {"input_ids": torch.tensor([[1, 2, 3]]), "pixel_values": images((4, 4))}


def test_a_vit_inside_another_model_is_found():
    before, after = clip()(**clip_inputs()), ga.convert(clip(), window(2))(**clip_inputs())
    assert torch.equal(after.text_embeds, before.text_embeds)
    assert not torch.allclose(after.image_embeds, before.image_embeds, atol=1e-3)

    backbone = from_timm(features_only=True, out_indices=[1])
    agree(ga.convert(backbone, window(9))(images()), backbone(images()))


def test_a_routed_model_is_saved_as_the_original(tmp_path):
    model = from_transformers()
    ga.convert(ga.convert(model, window(3)), ga.Routed(10)).save_pretrained(tmp_path)
    assert "graphattn" not in (tmp_path / "config.json").read_text()
    agree(tokens(hf.AutoModel.from_pretrained(tmp_path), images()), tokens(model, images()))


@pytest.mark.parametrize("options", [{}, {"attn_implementation": "eager"}])
@pytest.mark.parametrize("name", ["Dinov2", "ViT", "SiglipVision"])
def test_a_saved_pattern_comes_back_and_is_saved_again(name, options, tmp_path):
    local = again = ga.convert(from_transformers(name), window(3), layers=1)
    for folder in (tmp_path / "first", tmp_path / "second"):
        again.save_pretrained(folder)
        assert json.loads((folder / "config.json").read_text())["attn_implementation"] == SAVED_NAME
        again = type(from_transformers(name)).from_pretrained(folder, **options)
        assert conversion_of(again) == [None, window(3).to_dict()]
        agree(tokens(again, images()), tokens(local, images()))


def test_a_saved_pattern_inside_another_model_comes_back(tmp_path):
    local = again = ga.convert(clip(), window(2))
    for folder in (tmp_path / "first", tmp_path / "second"):
        again.save_pretrained(folder)
        assert json.loads((folder / "config.json").read_text())["attn_implementation"] == SAVED_NAME
        again = hf.CLIPModel.from_pretrained(folder)
        agree(again(**clip_inputs()).logits_per_image, local(**clip_inputs()).logits_per_image)


def test_a_saved_graph_that_cannot_come_back_is_refused_with_the_remedy(tmp_path, monkeypatch):
    model = from_transformers()
    finished = ga.Graph.from_pattern(window(3), GRID, global_tokens=1)
    ga.convert(model, finished).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="graphattn = None in its configuration"):
        hf.AutoModel.from_pretrained(tmp_path)
    stock = hf.AutoModel.from_pretrained(tmp_path, graphattn=None)
    agree(tokens(stock, images()), tokens(model, images()))

    monkeypatch.delitem(hf.AttentionInterface._global_mapping, SAVED_NAME)  # as before the import
    with pytest.raises(ValueError, match=r"import graphattn\.transformers before loading"):
        hf.AutoModel.from_pretrained(tmp_path)


def test_a_conversion_is_plain_data(model):
    assert conversion_of(model) is None
    graphs = [["cross", ga.Routed(9)], ga.TopK(5)]
    for converted in (ga.convert(model), ga.convert(model, graphs), ga.convert(model, "knn", 1)):
        data = json.loads(json.dumps(conversion_of(converted)))
        again = apply_conversion(model, data)
        assert conversion_of(again) == data
        assert torch.equal(tokens(again, images()), tokens(converted, images()))
    with pytest.raises(InputError, match="Fixed cannot be stored"):
        conversion_of(ga.convert(model, ga.Graph.full(46)))


def test_the_grid_follows_a_new_patch_size_or_stride():
    model, x = from_timm(), images((6, 10))
    local = ga.convert(model, window(2))
    local(x)
    for net in (model, local):
        net.set_input_size(patch_size=8)
    agree(local(x), model(x, attn_mask=window_mask((3, 5), 1, size=2)))
    for net in (model, local):
        net.patch_embed.proj.stride = 4, 4
    agree(local(x), model(x, attn_mask=window_mask((5, 9), 1, size=2)))


def test_layers_called_by_themselves_never_take_an_earlier_grid():
    model, x = from_timm(), torch.randn(2, 46, 32)
    local = ga.convert(model, window(3))
    local(images())
    with pytest.raises(InputError, match="call the whole model"):
        local.blocks(x)
    finished = ga.convert(model, ga.Graph.from_pattern(window(3), GRID, global_tokens=1))
    agree(finished.blocks[0](x), model.blocks[0](x, attn_mask=window_mask(GRID, 1)))
    assert torch.equal(ga.convert(model).blocks(x), model.blocks(x))


PEFT = {  # a linear map, the patch convolution, the patch embedding and a block
    from_timm: ("qkv", "patch_embed.proj", "patch_embed", "blocks.1"),
    from_transformers: ("fc1", "projection", "patch_embeddings", "layer.1"),
}


@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize("saved", [None, 2, 3])
@pytest.mark.parametrize("make", PEFT)
def test_peft_keeps_a_conversion(make, saved, convert_first):
    names, model = PEFT[make], make()
    config = peft.LoraConfig(
        target_modules=list(names[: 1 if saved else 2]),
        modules_to_save=[names[saved]] if saved else None,
    )
    expected = masked_by_force(model, images(), window_mask(GRID, 1)[None, None])
    if convert_first:
        tuned = peft.get_peft_model(ga.convert(model, window(3)), config)
    else:
        tuned = ga.convert(peft.get_peft_model(model, config), window(3))
    out = tuned.forward_features(images()) if make is from_timm else tuned(images())[0]
    agree(out, expected)


def test_accelerates_hooks_keep_a_conversion(model):
    expected = tokens(ga.convert(model, window(3)), images())
    for module in list(model.modules()):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=False))
    local = ga.convert(model, window(3))
    agree(tokens(local, images()), expected)
    remove_hook_from_module(local, recurse=True)
    agree(tokens(local, images()), expected)


def test_a_subclass_and_a_new_block_keep_working():
    class Pooled(timm.models.VisionTransformer):
        def forward_features(self, x):
            return super().forward_features(x).mean(1)

    model = from_timm()
    model.__class__ = Pooled
    local = ga.convert(model, window(3), layers=0)
    expected = tokens(ga.convert(from_timm(), window(3), layers=0), images()).mean(1)
    local.blocks[1] = model.blocks[1]
    assert isinstance(local, Pooled)
    agree(local.forward_features(images()), expected)


@pytest.mark.parametrize("graph", [window(3), ga.Routed(10), "routed"])
def test_every_layer_gives_the_attention_that_its_output_comes_from(graph):
    model = from_transformers(attn_implementation="eager")
    converted = ga.convert(model, graph, layers=[1])
    out = converted(images(), output_attentions=True)
    agree(out.last_hidden_state, tokens(converted, images()))
    first, second = out.attentions
    agree(first, model(images(), output_attentions=True).attentions[0])
    assert bool((second == 0).any()) == (graph == window(3))
    gradients = torch.autograd.grad(out.last_hidden_state.sin().sum(), out.attentions)
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


def compiled_and_counted(model, **options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options), graphs


@pytest.mark.parametrize("make", [from_timm, from_transformers])
def test_compiled_routing_with_padding_is_the_eager_one(make):
    model, keep = make(**{"depth" if make is from_timm else "num_hidden_layers": 1}), PADDING
    fast = ga.convert(model, ga.Routed(10))
    mask = keep[:, None, None] if make is from_timm else keep.long()

    def results(run):
        out = run(images(), mask)
        return out, torch.autograd.grad(out.sin().sum(), next(fast.parameters()))

    compiled, _ = compiled_and_counted(lambda x, mask: tokens(fast, x, mask))
    expected = results(lambda x, mask: tokens(fast, x, mask))
    agree(results(compiled), expected)
    assert not torch.allclose(expected[0], tokens(model, images(), mask), atol=1e-3)


@pytest.mark.parametrize(
    "graph", ["routed", window(3), pytest.param(ga.Routed(10), marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_new_image_sizes_compile_no_more_than_for_the_original(graph):
    model = from_transformers("DINOv3ViT", num_hidden_layers=1)
    converted = ga.convert(model, graph)
    compiled, graphs = compiled_and_counted(converted, dynamic=True)
    for grid in ((5, 9), (9, 5), (6, 7), (11, 7), (7, 13)):
        agree(compiled(images(grid))[0], converted(images(grid))[0])
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: timm.create_model("test_resnet"), "cannot convert a ResNet"),
        (lambda: from_transformers("ViTMAE"), "cannot convert a ViTMAEModel"),
        (lambda: from_timm(attn_layer="diff"), "built from DiffAttention"),
        (lambda: from_timm(patch_drop_rate=0.5), "patch_drop_rate=0"),
        (lambda: torch.nn.ModuleList([from_timm(), from_timm()]), "holds 2 ViTs"),
        (lambda: "facebook/dinov2-small", "cannot convert a str"),
    ],
)
def test_other_models_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        ga.convert(make(), graph=window(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [0, 2]}, "0 to 1, got layer 2"),
        ({"layers": "all"}, "got layer 'all'"),
        ({"layers": [1, -1]}, "each once"),
        ({"layers": []}, "one layer or more"),
        ({"graph": ["window"] * 3}, "3 graphs for 2 layers"),
        ({"graph": "octogon"}, "octagon"),
        ({"graph": causal(4)}, "2-D pattern"),
        ({"graph": ga.TopK(3, calibrate=(4, 4))}, "no weights"),
        ({"backend": "cuda"}, "back end"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ga.convert(from_timm(), **{"graph": window(3)} | options)


def test_a_graph_is_never_silently_wrong_or_bypassed():
    fixed = ga.convert(from_timm(), ga.Graph.from_pattern(window(3), GRID, global_tokens=1))
    with pytest.raises(InputError, match="5×9 grid but the image's is 9×5"):
        fixed(images((9, 5)))
    fixed.blocks[0].attn.fused_attn = False
    with pytest.raises(InputError, match="fused_attn"):
        fixed(images())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_a_covering_window_reproduces_published_models(name):
    try:
        model = hf.AutoModel.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    x = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = model(x).last_hidden_state
    actual = ga.convert(model, graph=window(16))(x).last_hidden_state
    assert_close(actual, expected, atol=1e-4, rtol=0)
    agree(ga.convert(model, graph=window(16), backend="numba")(x).last_hidden_state, expected)


@pytest.mark.parametrize("graph", [window(3), ga.TopK(5), [["cross", "window(3)"]]])
def test_a_masked_layer_keeps_its_named_back_end(graph):
    model, x = from_timm(), images()
    padding = (torch.arange(46) % 5 != 2).expand(2, 1, 1, 46)
    for mask in (padding, torch.randn(2, 2, 46, 46)):
        with ga.record_paths() as taken:
            out = tokens(ga.convert(model, graph, backend="reference"), x, mask)
        assert {choice.backend for choice in taken} == {"reference"}
        agree(out, tokens(ga.convert(model, graph), x, mask))


@pytest.mark.parametrize("name", MODELS)
def test_the_default_is_routed_and_a_small_image_is_the_original(name):
    model, x = MODELS[name][0](), images()
    fast, few = ga.convert(model), ga.convert(model, ga.Routed(30))
    assert "graph=Routed(tolerance=0.07)" in repr(fast)
    assert "Routed" not in repr(model)
    assert torch.equal(tokens(fast, x), tokens(model, x))
    assert not torch.equal(tokens(few, x), tokens(model, x))
    assert torch.cosine_similarity(tokens(few, x), tokens(model, x), -1).mean() > 0.98


def test_a_routed_model_obeys_masks_and_gives_its_attention():
    model, x = from_transformers(), images()
    fast, keep = ga.convert(model, ga.Routed(10)), PADDING
    weights = fast(x, attention_mask=keep.long(), output_attentions=True).attentions[0]
    assert torch.equal(weights > 0, keep[:, None, None].expand_as(weights))
    agree(weights.sum(-1), torch.ones(2, 2, 46))
    other, added = from_timm(), torch.randn(2, 2, 46, 46)
    agree(tokens(ga.convert(other, ga.Routed(10)), x, added), tokens(other, x, added))
