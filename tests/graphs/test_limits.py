"""What is too large is refused before its memory is taken, and what is linear is not refused."""

import pytest
import torch

import graphattn as ga
from graphattn.support.timing import peak_memory


def test_the_weights_of_a_large_routed_graph_are_refused():
    layer, x = ga.GraphAttention(4, 1, ga.Routed(64)), torch.randn(1, 200, 200, 4)

    def ask():
        with pytest.raises(ValueError, match="32,768, got 40,000"):
            layer(x, return_weights=True)

    assert peak_memory(ask, "cpu") < 2**28


def test_the_neighbours_of_a_graph_with_a_hub_are_refused():
    leaves = torch.arange(20_000)
    star = ga.Graph.from_edge_index(torch.stack([leaves, 0 * leaves]), len(leaves))
    with pytest.raises(ValueError, match=r"got 400,000,000; use graph\.edges"):
        star.neighbours()
    assert ga.max_pool(star, leaves.float().view(1, 1, -1, 1)).max() == 19_999


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({"pattern": "cross(1)", "calibrate": False}, True),
        ({"graph": "cross(1)"}, True),
        ({"pattern": "cross(1)"}, False),
        ({"calibrate": False}, False),
    ],
)
def test_a_gha_model_limits_its_tokens_only_where_their_square_counts(options, fits):
    model, image = ga.create_model("gha_nano", depth=1, **options), torch.zeros(1, 3, 260, 300)
    if fits:
        assert model(image).shape == (1, 10)
    else:
        with pytest.raises(ValueError, match=r"limit is 4,096.*calibrate=False"):
            model(image)
