"""An exported layer is right for every input that it accepts."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import graphattn as ga

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="export needs torch 2.7")


class Segmenter(nn.Module):
    """Its grid is a quarter of the image, so fixing the grid does not fix the image."""

    def __init__(self):
        super().__init__()
        self.patches, self.layer = nn.Conv2d(3, 8, 4, 4), ga.GraphAttention(8, 2, "octagon")

    def forward(self, images):
        return self.layer(self.patches(images).permute(0, 2, 3, 1))


IMAGES = torch.linspace(0, 99, 2 * 3 * 23 * 38).view(2, 3, 23, 38).sin()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_the_batch_can_be_dynamic(strict):
    model = Segmenter()
    with pytest.raises(Exception, match="only the batch can be dynamic"):
        torch.export.export(model, (IMAGES,), dynamic_shapes=[{2: Dim.AUTO}], strict=strict)
    exported = torch.export.export(model, (IMAGES,), dynamic_shapes=[{0: Dim.AUTO}], strict=strict)
    images = torch.randn(3, *IMAGES.shape[1:])
    assert_close(exported.module()(images), model(images))


BUILDERS = {
    "routed": ga.Routed(12),
    "knn": ga.KNN(3),
    "topk": ga.TopK(3),
    "within": ga.TopK(0.4, within="octagon"),
    "by head": ["cross", "full"],
}


@pytest.mark.parametrize("op", ["dot", pytest.param("gcn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("graph", BUILDERS)
def test_every_builder_exports_for_any_batch(graph, op):
    layer, x = ga.GraphAttention(8, 2, BUILDERS[graph], op), torch.randn(5, 5, 9, 8)
    ga.empty_cache()
    exported = torch.export.export(layer, (x[:2],), dynamic_shapes=[{0: Dim.AUTO}], strict=False)
    assert_close(exported.module()(x), layer(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_with_a_dynamic_height_and_width_is_refused(dynamo, tmp_path):
    axes = {"input_names": ["images"], "dynamic_axes": {"images": {2: "height", 3: "width"}}}
    with pytest.raises(Exception, match="only the batch can be" if dynamo else "dynamo=True"):
        torch.onnx.export(Segmenter().eval(), (IMAGES,), tmp_path / "a.onnx", dynamo=dynamo, **axes)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", [ga.max_pool, ga.weighted_sum])
def test_a_trace_is_refused(run):
    with pytest.raises(ValueError, match=r"torch\.jit\.trace is not supported"):
        torch.jit.trace(Segmenter(), IMAGES)
    with pytest.raises(ValueError, match=r"torch\.jit\.trace is not supported"):
        torch.jit.trace(lambda v: run(ga.Graph.full(23), v), IMAGES)


def test_a_mask_that_would_move_the_graph_is_refused():
    x, mask = torch.randn(2, 5, 9, 8), torch.ones(2, 5, 9, dtype=torch.bool)
    with pytest.raises(ValueError, match="cannot be exported with a padding mask"):
        torch.export.export(ga.GraphAttention(8, 2, "octagon"), (x,), {"mask": mask})
