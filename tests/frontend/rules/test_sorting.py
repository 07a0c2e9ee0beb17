import math

import pytest
import torch
from exporting import check_export
from harness import check


def ordered(x):
    return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.topk(2, 0).values


def with_ties(shape, dtype=torch.float32):
    x = torch.randint(-5, 6, shape).to(dtype)
    if dtype.is_floating_point:
        x[0, :5] = torch.tensor([math.nan, -0.0, math.inf, -math.nan, -math.inf])
    return (x,)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int64], ids=str
)
def test_sorts_are_stable_and_put_nan_last(dtype):
    check(ordered, with_ties((3, 7), dtype), with_ties((70, 133), dtype))


def test_order_statistics():
    def function(x, repeated):
        chosen = x.topk(3), x.topk(70, largest=False), x.kthvalue(4, 0), x.median(1), x.median()
        holed = x.masked_fill(x > 2, math.nan)
        return chosen, holed.nanmedian(0).values, holed.median(1).values, repeated.mode(1).values

    calls = [(torch.randn(shape), torch.randint(4, shape)) for shape in [(5, 80), (8, 333)]]
    check(function, *calls)


def test_sorts_in_each_dialect(dialect):
    check_export(ordered, with_ties((3, 7)), with_ties((6, 11)), dialect=dialect)
