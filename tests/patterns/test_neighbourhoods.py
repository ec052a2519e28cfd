import itertools

import pytest
import torch
from natten_api.oracle import heard

import graphattn as ga
from graphattn.patterns import Kernel, Pattern, Shape, causal, neighbourhood_1d, octagon, window


def dense(pattern, grid):
    return ga.Graph.from_pattern(pattern, grid).to_dense().contiguous()


@pytest.mark.parametrize("border", ["slide", "causal"])
@pytest.mark.parametrize(("size", "dilation"), list(itertools.product((1, 2, 4, 5), (1, 3))))
def test_strides_match_a_loop(size, dilation, border):
    for stride, spare in itertools.product(range(1, size + 1), (0, 1, 5, 8)):
        length = size * dilation + spare
        expected = torch.zeros(length, length)
        for cell in range(length):
            expected[cell, heard(cell, length, size, stride, dilation, border == "causal")] = 1
        pattern = neighbourhood_1d(size, dilation, stride, border=border)
        assert torch.equal(dense(pattern, length), expected)


@pytest.mark.parametrize(
    ("first", "first_grid", "second", "second_grid"),
    [
        (causal(3), (5,), octagon(), (6, 7)),
        (window(2, border=("wrap", "clip")), (4, 5), neighbourhood_1d(3, 2, 2), (9,)),
        (neighbourhood_1d(3, 1, 2, border="causal"), (5,), neighbourhood_1d(4, 2), (9,)),
    ],
)
def test_a_product_hears_what_both_patterns_allow(first, first_grid, second, second_grid):
    product = first * second
    expected = torch.kron(dense(first, first_grid), dense(second, second_grid))
    assert torch.equal(dense(product, first_grid + second_grid), expected)
    assert Pattern.from_dict(product.to_dict()) == product


def test_the_shift_counts_only_the_edges_that_a_causal_border_keeps():
    kernels = Kernel(Shape([0]), Shape([0, 1, 2])), Kernel(Shape([1]), Shape([0, 1]))
    for length in range(3, 9):
        best, *each = (
            dense(Pattern(*kernels, offset=offset, border="causal"), length)
            for offset in (None, 0, 1)
        )
        assert best.sum() == max(graph.sum() for graph in each)
        assert not best.triu(1).any()


@pytest.mark.parametrize("bias", ["relative", "alibi"])
def test_a_causal_border_at_stride_1_is_the_causal_pattern(bias):
    pattern = neighbourhood_1d(3, border="causal")
    assert torch.equal(dense(pattern, 7), dense(causal(3), 7))
    x = torch.randn(1, 7, 32, requires_grad=True)
    ga.GraphAttention(32, 2, pattern, bias=bias)(x)[:, 1].sum().backward()
    assert x.grad[0].any(1).tolist() == [True] * 2 + [False] * 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: octagon() * octagon(), "at most 3 axes, got 4"),
        (lambda: neighbourhood_1d(3, stride=4), "at most the size, 3, got 4"),
        (lambda: window(2, border=("clip", "causal")), "one cell thick .* got 2 on axis 1"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
