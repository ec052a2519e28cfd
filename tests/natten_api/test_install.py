import ast
import importlib
import inspect
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
from natten_api import oracle

from graphattn.natten import legacy

DINAT = "transformers.models.dinat.modeling_dinat"
INTERFACES = Path(__file__).with_name("interfaces")


@pytest.fixture(autouse=True)
def _no_natten(monkeypatch):
    """Each test starts with neither NATTEN nor DiNAT imported, and what it imports is forgotten."""

    def taken_out():
        names = [name for name in sys.modules if name == DINAT or name.split(".")[0] == "natten"]
        return {name: sys.modules.pop(name) for name in names}

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = taken_out()
    yield
    taken_out()
    sys.modules.update(before)
    if checks := sys.modules.get("transformers.utils.import_utils"):
        checks.is_natten_available.cache_clear()


def installed(version):
    legacy.install(version)
    return importlib.import_module("natten")


@pytest.mark.parametrize("version", ["0.14.6", "0.15.1", "0.17.5", "0.21.7"])
def test_a_version_has_the_names_order_and_defaults_of_its_source(version):
    assert installed(version[:4]).__version__ == version
    for line in (INTERFACES / f"{version}.txt").read_text().splitlines()[1:]:
        path, called, arguments = line.partition("(")
        module, _, name = path.rpartition(".")
        ours = getattr(importlib.import_module(module), name)
        if not called:
            continue
        theirs = ast.parse(f"def f({arguments}: pass").body[0].args
        defaults = [inspect.Parameter.empty] * (len(theirs.args) - len(theirs.defaults))
        defaults += map(ast.literal_eval, theirs.defaults)
        parameters = iter(inspect.signature(ours).parameters.values())
        for argument, default in zip(theirs.args, defaults, strict=True):
            own = next(parameters)
            if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
                break
            assert own.name == argument.arg, line
            assert default in (inspect.Parameter.empty, own.default), line


@pytest.mark.parametrize(("version", "causal"), [("0.14", False), ("0.15", False), ("0.17", True)])
def test_a_modules_fifth_argument_means_what_it_did(version, causal):
    natten = installed(version)
    layer, x = natten.NeighborhoodAttention2D(32, 2, 3, None, True), torch.randn(2, 6, 7, 32)
    assert (layer.rpb is None) == causal == hasattr(natten, "context")
    assert (natten.NeighborhoodAttention2D(32, 2, 3).rpb is None) == causal
    window = {"kernel_size": (3, 3), "dilation": (1, 1), "is_causal": (causal, causal)}
    mixed = oracle.attend(*layer.qkv(x).view(2, 6, 7, 3, 2, 16).unbind(3), rpb=layer.rpb, **window)
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(layer))(x), layer.proj(mixed[0].flatten(3))
    )


@pytest.mark.parametrize(
    ("version", "qk", "av"),
    [
        ("0.14", "natten2dqkrpb(q, k, rpb, 3, 2)", "natten2dav(a, v, 3, 2)"),
        (
            "0.14",
            "NATTEN2DQKRPBFunction.apply(q, k, rpb, 3, 2)",
            "NATTEN2DAVFunction.apply(a, v, 3, 2)",
        ),
        ("0.15", "na2d_qk_with_bias(q, k, rpb, 3, 2)", "na2d_av(a, v, 3, 2)"),
        ("0.15", "na3d_qk_with_bias(q, k, rpb, 5, 3, 1, 2)", "na3d_av(a, v, 5, 3, 1, 2)"),
        ("0.17.1", "natten3dqkrpb(q, k, rpb, 5, 3, 1, 2)", "natten3dav(a, v, 5, 3, 1, 2)"),
        (
            "0.15",
            "NeighborhoodAttention3DQKAutogradFunction.apply(q, k, rpb, None, 5, 3, 1, 2)",
            "NeighborhoodAttention3DAVAutogradFunction.apply(a, v, None, 5, 3, 1, 2)",
        ),
        (
            "0.17",
            "NeighborhoodAttention2DQKAutogradFunction.apply(q, k, rpb, None, 3, 2, False)",
            "NeighborhoodAttention2DAVAutogradFunction.apply(a, v, None, 3, 2, False)",
        ),
    ],
)
def test_each_spelling_of_the_split_calls(version, qk, av):
    names, n = vars(installed(version).functional), 3 if "3d" in qk.lower() else 2
    window = {"kernel_size": (5, 3, 3), "dilation": (1, 2, 2), "is_causal": (False,) * 3}
    window = {name: value[-n:] for name, value in window.items()}
    tensors = {name: torch.randn(1, *(5, 6, 7)[-n:], 2, 16) for name in ("query", "key", "value")}

    def pair(query, key, value, rpb, **window):
        q, k, v = (x.movedim(-2, 1) for x in (query / 4, key, value))
        given = names | {"q": q, "k": k, "v": v, "rpb": rpb}
        return eval(av, given | {"a": eval(qk, given).softmax(-1)}).movedim(1, -2)

    oracle.assert_agrees(pair, tensors | {"rpb": torch.randn(2, *(9, 5, 5)[-n:])}, window)


def test_a_volumes_module_of_0_15_has_its_depth_apart():
    layer = installed("0.15").NeighborhoodAttention3D(32, 2, 3, 5, 2, 1)
    later = legacy.NeighborhoodAttention3D(32, 2, (5, 3, 3), (1, 2, 2), rel_pos_bias=True)
    later.load_state_dict(layer.state_dict())
    x = torch.randn(1, 5, 6, 7, 32)
    assert torch.equal(layer(x), later(x))
    assert (layer.window_size_d, layer.window_size) == (5, 6)


def test_switches_remember_and_change_no_result():
    natten, x = installed("0.17"), torch.randn(1, 5, 9, 32)
    layer = natten.NeighborhoodAttention2D(32, 2, 3)
    before = layer(x)
    for on, memory in ((True, "strict"), (False, "default")):
        natten.use_fused_na(on)
        natten.use_autotuner(backward_pass=on)
        natten.set_memory_usage_preference(memory)
        assert natten.is_fna_enabled() == natten.context.is_autotuner_enabled() == on
        assert natten.is_memory_usage_strict() == on
        assert torch.equal(layer(x), before)


@pytest.mark.parametrize("split", [False, True])
def test_fvcore_counts_the_windows_products(split):
    pytest.importorskip("fvcore")
    natten, x = installed("0.17"), torch.randn(2, 5, 9, 32)

    class Split(torch.nn.Module):
        def forward(self, x):
            return natten.functional.na1d_av(natten.functional.na1d_qk(x, x, 9), x, 9)

    model = Split() if split else natten.NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True)
    attention, projections = 2 * 9 * x.numel(), 0 if split else 4 * 32 * x.numel()
    assert natten.flops.get_flops(model, x, disable_warnings=True) == attention + projections
    shapes = [(2, 5, 9, 2, 16)] * 3
    assert natten.flops.fna_flop_count(*shapes, (3, 3), (1, 1), (False,) * 2, True) == 2 * attention


@pytest.mark.parametrize("version", ["0.14.4", "0.1", 0.17])
def test_another_version_is_refused(version):
    with pytest.raises(ValueError, match=r"one of 0\.14\.6, .* got"):
        legacy.install(version)


def test_what_is_lacking_imports_and_refuses_a_call():
    with pytest.raises(ValueError, match="no merge_attentions"):
        installed("0.21").merge_attentions([], [])


@pytest.fixture
def dinat():
    pytest.importorskip("transformers")
    legacy.install()
    return importlib.import_module(DINAT)


def classifier(dinat):
    sizes = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "dilations": [[1, 2], [1]]}
    config = dinat.DinatConfig(**sizes, kernel_size=3, num_labels=10, drop_path_rate=0.0)
    return dinat.DinatForImageClassification(config)


@pytest.mark.filterwarnings("error")
def test_imports_resolve_after_installing_even_twice():
    legacy.install()
    legacy.install()
    import natten.functional
    from natten import NeighborhoodAttention2D

    assert natten.functional.natten2dav == legacy.natten2dav
    assert NeighborhoodAttention2D is legacy.NeighborhoodAttention2D


def test_it_says_when_a_real_natten_is_imported():
    sys.modules["natten"] = types.SimpleNamespace(__version__="0.21.7")
    with pytest.warns(UserWarning, match=r"NATTEN 0\.21\.7 is already imported"):
        legacy.install()
    assert importlib.import_module("natten").na2d == legacy.na2d


def test_dinat_may_be_imported_first_and_trains_on_an_oblong_image():
    pytest.importorskip("transformers")
    importlib.import_module("transformers.utils.import_utils").is_natten_available.cache_clear()
    sys.modules["natten"] = None  # hides a real one
    dinat = importlib.import_module(DINAT)
    legacy.install()
    model = classifier(dinat)
    model(torch.randn(2, 3, 40, 56), labels=torch.tensor([1, 7])).loss.backward()
    assert all(p.grad.abs().sum() > 0 for name, p in model.named_parameters() if "rpb" in name)
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(("grid", "heads"), [((10, 14), 2), ((7, 6), 6)])
def test_dinats_attention_is_neighbourhood_attention(dinat, grid, heads):
    layer = dinat.NeighborhoodAttention(dinat.DinatConfig(), 16 * heads, heads, 3, 2)
    torch.nn.init.normal_(layer.rpb)
    x = torch.randn(2, *grid, 16 * heads)
    q, k, v = (each(x).unflatten(-1, (heads, 16)) for each in (layer.query, layer.key, layer.value))
    window = {"kernel_size": (3, 3), "dilation": (2, 2), "is_causal": (False, False)}
    out, scores = oracle.attend(q, k, v, rpb=layer.rpb, **window)
    torch.testing.assert_close(layer(x), (out.flatten(3),))
    torch.testing.assert_close(
        layer(x, output_attentions=True), (out.flatten(3), scores.softmax(-1))
    )
