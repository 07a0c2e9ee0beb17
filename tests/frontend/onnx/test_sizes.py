"""Sizes are exact integers, while the model's own arithmetic wraps and rounds."""

import numpy as np
import pytest
from onnx_models import check, model_of

import rushlight

LEAST, MOST = -(2**63), 2**63 - 1


def test_arithmetic_on_sizes_wraps_and_rounds_as_on_any_tensor():
    text = """(float[n] x) => (a, b, c, d) { s = Shape(x)
        i = Cast<to=6>(s) j = Mul(i, odd) a = Cast<to=7>(j)
        k = Mul(s, huge) b = Mod(k, five)
        f = Cast<to=1>(s) g = Add(f, coarse) c = Cast<to=7>(g)
        long = Greater(s, five) end = Where(long, least, zero) d = Slice(x, back, end, zero, back)
    }"""
    numbers = {"huge": [2**62 - 57], "five": [5], "least": [LEAST], "zero": [0], "back": [-1]}
    model = model_of(text, odd=np.int32(2**30 + 3), coarse=np.float32(2**25), **numbers)
    check(model, {"n": 1}, {"n": 7})


def test_a_narrowing_cast_of_data_may_change_its_sign():
    text = """(float[n] x, int64[1] k, uint32[1] u) => (a, b) {
        i = Cast<to=6>(k) end = Cast<to=7>(i) a = Slice(x, zero, end)
        j = Cast<to=6>(u) start = Cast<to=7>(j) b = Slice(x, start, most) }"""
    wrapping = {"n": 5, "k": np.array([MOST]), "u": np.array([2**32 - 2], np.uint32)}
    check(model_of(text, zero=[0], most=[MOST]), {"n": 3}, wrapping)


def chain(layer, count):
    """`layer` reads `x@` and gives `x#`."""
    nodes = (layer.replace("@", f"{k}").replace("#", f"{k + 1}") for k in range(count))
    text = f"(float[n] x0) => (x{count}) {{ {' '.join(nodes)} }}"
    return model_of(text, zero=[0], one=[1], two=[2], back=[-1], tail=[-5], most=[MOST])


@pytest.mark.parametrize(
    "layer",
    [
        "x# = Slice(x@, one, back)",
        "x# = Slice(x@, two, most)",
        """v@ = Slice(x@, one, most) t@ = Slice(v@, two, most) u@ = Slice(v@, zero, two)
            x# = Concat<axis=0>(t@, u@)""",
    ],
    ids=["crop", "drop", "roll"],
)
def test_the_size_after_many_slices_stays_short(layer):
    program = check(chain(layer, 8), {"n": 3}, {"n": 40})
    assert "as_size" not in str(program)
    assert len(str(rushlight.export(chain(layer, 30)))) < 100_000


def test_a_size_that_doubles_in_length_with_each_layer_is_given_a_name():
    layer = "t@ = Slice(x@, tail, most) x# = Concat<axis=0>(t@, x0)"
    check(chain(layer, 8), {"n": 1}, {"n": 9})
    assert len(str(rushlight.export(chain(layer, 30)))) < 100_000


def test_a_cache_may_be_empty_when_it_is_moved_first_or_joined_in_a_branch():
    text = """(float[2, p, 4] both, float[q, 4] past, float[n, 4] x, bool cached) => (a, b) {
        keys = Gather(both, zero) t = Transpose(keys) u = Transpose(x) a = Concat<axis=1>(t, u)
        b = If(cached) <then_branch = g() => (c) { c = Concat<axis=0>(past, x) },
            else_branch = h() => (d) { d = Identity(x) }> }"""
    check(model_of(text, zero=0), {"p": 0, "q": 0, "n": 2}, {"p": 3, "q": 2, "n": 1})


def test_a_length_that_a_short_input_would_make_negative_is_checked_and_stays_symbolic():
    text = """(float[1, 1, n] x) => (a, b, c) { y = Conv(x, w) s = Shape(y) a = Reshape(y, s)
        n = Shape<start=2>(x) less = Sub(n, four) b = ConstantOfShape(less)
        long = Greater(n, four) any = Where(long, n, back) c = Reshape(x, any) }"""
    model = model_of(text, w=np.ones((1, 1, 3), np.float32), four=[4], back=[-1])
    program = check(model, {"n": 4}, {"n": 9})
    assert str(program).count("as_size") == 1  # The one that may be -1.
    with pytest.raises(rushlight.InputError, match="n - 4 >= 0"):
        program.compile()(np.ones((1, 1, 3), np.float32))


def test_a_slice_of_one_element_stretches_even_if_its_axis_might_have_been_empty():
    text = """(float[1, 1, n] x) => (a, b, c) { y = Conv(x, w) s = Shape(y)
        first = Slice(y, zero, one, back) last = Slice(y, back, most, back) t = Shape(first)
        a = Sub(first, y) b = Expand(last, s) c = Expand(y, t) }"""
    numbers = {"zero": [0], "one": [1], "back": [-1], "most": [MOST]}
    check(model_of(text, w=np.ones((1, 1, 3), np.float32), **numbers), {"n": 3}, {"n": 9})
