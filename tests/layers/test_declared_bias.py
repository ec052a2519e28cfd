"""A builder names the pattern that it lays, and a position bias never goes missing in silence."""

import pytest
import torch
from torch import nn

import graphattn as ga
from graphattn.patterns import window


class Undeclared(nn.Module):
    def __init__(self, pattern="octagon"):
        super().__init__()
        self.pattern = pattern

    def forward(self, q, k, grid):
        assert q.max().isfinite()  # it needs real tokens
        return ga.Graph.from_pattern(self.pattern, grid)


class Declared(Undeclared):
    def __init__(self, pattern="octagon"):
        super().__init__(pattern)
        self.lays = pattern


X = torch.linspace(-1, 1, 400).view(1, 5, 10, 8).sin()


@pytest.mark.parametrize("pattern", ["octagon", window(5, border="wrap")])
@pytest.mark.parametrize("bias", ["auto", "relative", "alibi"])
def test_a_builder_that_names_its_pattern_gets_its_bias(pattern, bias):
    built_in, own = (ga.GraphAttention(8, 2, g, bias=bias) for g in (pattern, Declared(pattern)))
    own.load_state_dict(built_in.state_dict())
    assert torch.equal(own(X), built_in(X))


@pytest.mark.parametrize("graph", [Undeclared, lambda: ["cross", Undeclared()]])
def test_one_that_does_not_is_asked_to(graph):
    with pytest.raises(ValueError, match=r'Undeclared returns a pattern.*`lays`.*bias="none"'):
        ga.GraphAttention(8, 2, graph())(X)
    with pytest.raises(ValueError, match="`lays`"):
        ga.GraphAttention(8, 2, graph(), bias="relative")
    for options in ({"bias": "none"}, {"op": "gat"}):
        assert ga.GraphAttention(8, 2, graph(), **options)(X).shape == X.shape


def test_another_pattern_than_the_named_one_is_refused():
    layer = ga.GraphAttention(8, 2, Declared())
    layer.builder.pattern = "cross"
    with pytest.raises(ValueError, match="another graph"):
        layer(X)


def test_loading_neither_adds_nor_removes_a_bias():
    biased, plain = (ga.GraphAttention(8, 2, Declared(), bias=bias) for bias in ("auto", "none"))
    with pytest.raises(RuntimeError, match=r"Missing key.*bias\.tables\.0"):
        biased.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*bias\.tables\.0"):
        plain.load_state_dict(biased.state_dict())
    assert biased.bias is not None
    assert plain.bias is None


class Unbiased(Undeclared):
    lays = None


@pytest.mark.parametrize("graph", ["stored", [["cross", "stored"]]])
@pytest.mark.parametrize(
    ("then", "now"), [(Declared, Undeclared), (Unbiased, Undeclared), (Unbiased, Declared)]
)
def test_a_stored_model_has_the_bias_that_it_was_saved_with(then, now, graph, tmp_path):
    ga.register_builder("stored")(then)
    sizes = {"depths": (1,), "heads": (2,), "pattern_stages": 1, "img_size": 16}
    model, images = ga.create_model("pat_nano", graph=graph, **sizes), torch.randn(1, 3, 16, 16)
    ga.save(model, tmp_path)
    ga.register_builder("stored")(now)
    ga.save(ga.load(tmp_path), tmp_path)
    for loaded in (ga.load(tmp_path), ga.load(tmp_path).resized(24)):
        assert loaded.state_dict().keys() == model.state_dict().keys()
        assert torch.equal(loaded(images), model.eval()(images))
