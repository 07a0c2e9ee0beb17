"""If, Loop, Scan and sequences, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import by_reference, check, model_of

import rushlight

slow = pytest.mark.slow
YES, NO, ENDLESS = np.array(True), np.array(False), np.array(2**63 - 1)
CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "second": np.array([1]),
    "yes": YES,
    "endless": ENDLESS,
    "half": np.float32(0.5),
    "w": np.random.default_rng(0).standard_normal((4, 4)).astype("f"),
}


def model(text, opset=21, **weights):
    return model_of(text, opset, **{k: x for k, x in CONSTANTS.items() if k in text} | weights)


def test_branches_read_outer_values_and_only_the_one_that_is_taken_checks():
    branching = model("""(float[n, 4] x, bool c, int64 k) => (float[a, 4] y, float[4] z) {
        r = Relu(x)
        y, z = If(c) <
            then_branch = t () => (ty, tz) { ty = Concat<axis=0>(r, x)  tz = Gather(x, k) },
            else_branch = e () => (ey, ez) { ey = MatMul(r, w)  ez = Gather(w, one) }>
    }""")
    calls = {"n": 3, "c": YES}, {"n": 5, "c": NO, "k": np.array(99)}
    run = check(branching, *calls).compile()
    with pytest.raises(IndexError, match="out of range"):
        run(np.ones((3, 4), "f"), YES, np.array(99))


@slow
def test_a_branch_s_sizes_may_depend_on_its_data_or_on_a_condition_of_sizes():
    branching = model(
        """(int64[n] x, bool c) => (int64[1, a] y, int64[b] z) {
        y = If(c) <
            then_branch = t () => (ty) { ty = NonZero(x) },
            else_branch = e () => (ey) { u = Unique(x)  ey = Unsqueeze(u, first) }>
        size = Size(x)
        long = Greater(size, four)
        z = If(long) <
            then_branch = t () => (tz) { tz = Slice(x, first, second) },
            else_branch = e () => (ez) { ez = Concat<axis=0>(x, x) }>
    }""",
        four=np.array(4),
    )
    check(branching, {"n": 9, "c": YES}, {"n": 3, "c": NO}, {"n": 1, "c": YES})


SQUEEZING = """(float[n, m] x, bool given) => (float[a] y) {{
    size = Shape<start=1>(x)
    is_one = Equal(size, one)
    kept = If({}) <
        then_branch = t () => (ty) {{ ty = Squeeze(x, second) }},
        else_branch = e () => (ey) {{ ey = Identity(x) }}>
    y = Reshape(kept, flat)
}}"""


def test_branches_of_different_ranks_need_a_condition_on_sizes_which_is_then_checked():
    squeezing = model(SQUEEZING.format("is_one"), flat=np.array([-1]))
    run = check(squeezing, {"n": 2, "m": 3}, {"n": 1, "m": 5}).compile()
    with pytest.raises(RuntimeError, match="take the other branch"):
        run(np.ones((2, 1), "f"), YES)
    with pytest.raises(rushlight.UnsupportedError, match=r"If .* differ in rank"):
        rushlight.export(model(SQUEEZING.format("given"), flat=np.array([-1])))


@slow
def test_a_branch_whose_sizes_cannot_fit_is_an_error_only_if_it_is_taken():
    branching = model("""(float[3] x, bool c) => (float[a] y) {
        y = If(c) <
            then_branch = t () => (ty) { ty = Reshape(x, second) },
            else_branch = e () => (ey) { ey = Neg(x) }>
    }""")
    run = check(branching, {"c": NO}, oracle=by_reference).compile()
    with pytest.raises(RuntimeError, match="do not fit"):
        run(np.ones(3, "f"), YES)


HALVING = """(float[n] x, int64 trips, bool c) => (float[n] y, float[a, n] rows, int64[a] ks) {{
    y, rows, ks = Loop({}, c, x) <body = b (int64 i, bool on, v) => (more, next, row, k) {{
        next = Mul(v, half)
        row = Add(v, x)
        k = Identity(i)
        size = ReduceL1<keepdims=0>(next)
        more = Greater(size, half)
    }}>
}}"""


@slow
@pytest.mark.parametrize("limit", ["trips", "endless", "three", "forty", '""'])
def test_a_loop_that_data_ends_gives_a_row_for_each_iteration(limit):
    halving = model(HALVING.format(limit), three=np.array(3), forty=np.array(40))
    calls = {"n": 50, "trips": ENDLESS}, {"n": 7, "trips": np.array(2)}, {"n": 1, "trips": ENDLESS}
    run = check(halving, *(x | {"c": YES} for x in calls)).compile()
    y, rows, _ = run(x := np.ones(3, "f"), ENDLESS, NO).values()
    assert (y.tolist(), rows.shape) == (x.tolist(), (0, 3))


@slow
def test_a_long_loop_takes_linear_time():
    counting = model("""(int64 n) => (int64[a] ks) {
        ks = Loop(endless, yes) <body = b (int64 i, bool on) => (more, k) {
            k = Mul(i, i)  more = Less(i, n)
        }>
    }""")
    (ks,) = rushlight.export(counting).compile()(np.array(2_000_000)).values()
    np.testing.assert_array_equal(ks, np.arange(2_000_001) ** 2)


@pytest.mark.parametrize("length", ["n", pytest.param(3, marks=slow), pytest.param(40, marks=slow)])
def test_a_loop_appends_to_a_sequence_which_is_then_concatenated(length):
    appending = model(
        f"""(float[{length}, m, 4] x) => (float[m, a] y, float[m, b, 4] z, int64 k) {{
        shape = Shape(x)
        trips = Gather(shape, zero)
        h0 = Gather(x, zero)
        s0 = SequenceConstruct(h0)
        h, s = Loop(trips, yes, h0, s0) <
                body = b (int64 i, bool on, v, list) => (more, next, longer) {{
            row = Gather(x, i)
            p = MatMul(v, w)
            q = Mul(p, row)
            next = Tanh(q)
            longer = SequenceInsert(list, next)
            more = Identity(on)
        }}>
        y = ConcatFromSequence<axis=1>(s)
        z = ConcatFromSequence<axis=1, new_axis=1>(s)
        k = SequenceLength(s)
    }}""",
        w=CONSTANTS["w"] / 4,
    )
    check(appending, {"n": 5, "m": 2}, {"n": 37, "m": 3})


@slow
@pytest.mark.parametrize("length", ["n", 40])
def test_a_loop_may_slice_by_its_number_and_grow_what_it_carries(length):
    growing = model(f"""(float[{length}, 4] x) => (y, t, z) {{
        shape = Shape(x)
        trips = Gather(shape, zero)
        top = Slice(w, first, second)
        y, t, z = Loop(trips, yes, w, top) <
                body = b (int64 i, bool on, v, s) => (more, next, sum, row) {{
            from = Unsqueeze(i, first)
            to = Add(from, one)
            row = Slice(x, from, to)
            back = Neg(second)
            end = Unsqueeze(endless, first)
            last = Slice(v, back, end)
            new = Add(row, last)
            next = Concat<axis=0>(v, new)
            sum = Add(s, row)
            more = Identity(on)
        }}>
    }}""")
    check(growing, {"n": 5}, {"n": 1})


@slow
def test_what_a_loop_carries_may_shrink_to_nothing():
    popping = model("""(float[n] x) => (float[a] y, float[b] sums) {
        y, sums = Loop(endless, yes, x) <body = b (int64 i, bool on, v) => (more, rest, sum) {
            end = Shape(v)
            rest = Slice(v, second, end)
            sum = ReduceSum<keepdims=0>(v)
            size = Size(rest)
            more = Greater(size, zero)
        }>
    }""")
    check(popping, {"n": 6}, {"n": 1})


@slow
def test_what_a_loop_carries_may_be_broadcast_by_its_first_iteration():
    summing = model("""(float[n, m] x) => (float[m] y) {
        shape = Shape(x)
        trips = Gather(shape, zero)
        y = Loop(trips, yes, half) <body = b (int64 i, bool on, v) => (more, next) {
            row = Gather(x, i)  next = Add(v, row)  more = Identity(on)
        }>
    }""")
    check(summing, {"n": 5, "m": 3}, {"n": 1, "m": 8})


@slow
def test_what_a_loop_carries_may_grow_with_no_bound():
    doubling = model("""(float[n] x, int64 most) => (float[a] y, float[b] z, int64[c] sizes) {
        y, z, sizes = Loop(endless, yes, x, x) <
                body = b (int64 i, bool on, v, u) => (more, next, before, size) {
            less = Mul(v, half)
            next = Concat<axis=0>(v, less)
            before = Identity(v)
            size = Size(next)
            more = Less(size, most)
        }>
    }""")
    check(doubling, {"n": 3, "most": np.array(5000)}, {"n": 5})


def test_a_rank_that_grows_needs_a_trip_count_that_is_fixed():
    nesting = model("""(float[n] x, int64 trips) => (y) {
        y = Loop(trips, yes, x) <body = b (int64 i, bool on, v) => (more, next) {
            next = Unsqueeze(v, first)  more = Identity(on)
        }>
    }""")
    with pytest.raises(rushlight.UnsupportedError, match=r"Loop .* whose rank changes"):
        rushlight.export(nesting)
    run = rushlight.export(nesting, (np.ones(2, "f"), np.array(3))).compile()
    assert run(np.ones(5, "f"), np.array(3))["y"].shape == (1, 1, 1, 5)


@slow
def test_a_loop_may_append_tensors_of_different_lengths():
    ragged = model("""(int64[n, m] x) => (int64[1, a] y, int64 count) {
        shape = Shape(x)
        trips = Gather(shape, zero)
        none = SequenceEmpty<dtype=7>()
        all = Loop(trips, yes, none) <body = b (int64 i, bool on, s) => (more, longest) {
            row = Gather(x, i)
            found = NonZero(row)
            longer = SequenceInsert(s, found)
            whole = Unsqueeze(row, first)
            longest = SequenceInsert(longer, whole)
            more = Identity(on)
        }>
        y = ConcatFromSequence<axis=1>(all)
        count = SequenceLength(all)
    }""")
    check(ragged, {"n": 30, "m": 2}, {"n": 2, "m": 9})


@slow
def test_rows_of_different_shapes_are_an_error():
    ragged = model("""(int64[n, 4] x) => (int64[n, 1, a] y) {
        shape = Shape(x)
        trips = Gather(shape, zero)
        y = Loop(trips, yes) <body = b (int64 i, bool on) => (more, found) {
            row = Gather(x, i)  found = NonZero(row)  more = Identity(on)
        }>
    }""")
    run = check(ragged, {"x": np.eye(4, dtype=int), "n": 4}, {"x": np.ones((2, 4), int), "n": 2})
    with pytest.raises(RuntimeError, match="different shapes"):
        run.compile()(np.tri(4, dtype=int))


@slow
def test_loops_and_branches_nest():
    nested = model("""(float[n, 4] x, int64 m) => (float[4] y, float[a] z) {
        shape = Shape(x)
        trips = Gather(shape, zero)
        start = Gather(w, zero)
        none = SequenceEmpty()
        y, all = Loop(trips, yes, start, none) <body = b (int64 i, bool on, v, s) => (on2, v2, s2) {
            row = Gather(x, i)
            v2, s2 = Loop(i, yes, v, s) <body = c (int64 j, bool go, u, t) => (go2, u2, t2) {
                early = Less(j, m)
                u2 = If(early) <
                    then_branch = p () => (r) { r = Add(u, row) },
                    else_branch = q () => (r) { r = Mul(u, half) }>
                t2 = SequenceInsert(t, u2)
                go2 = Identity(go)
            }>
            on2 = Identity(on)
        }>
        z = ConcatFromSequence<axis=0>(all)
    }""")
    check(nested, {"n": 6, "m": np.array(3)}, {"n": 2, "m": np.array(5)})


@slow
def test_each_iteration_draws_new_numbers():
    drawing = model("""(int64 n) => (float[n, 3] y) {
        y = Loop(n, yes) <body = b (int64 i, bool on) => (more, r) {
            r = RandomUniform<shape=[3]>()  more = Identity(on)
        }>
    }""")
    run = rushlight.export(drawing).compile()
    assert len(np.unique([run(np.array(5))["y"] for _ in range(2)])) > 28


@slow
@pytest.mark.parametrize("length", ["n", 3])
def test_scan(length):
    scanning = model(f"""(float[m, 4] h, float[{length}, m, 4] x, float[m, {length}, 4] u)
            => (float[m, 4] last, float[m, 4, {length}] y, float[{length}, m, 4] z) {{
        last, y, z = Scan<num_scan_inputs=2, scan_input_axes=[0, -2], scan_input_directions=[0, 1],
            scan_output_axes=[-1, 0], scan_output_directions=[0, 1],
            body = b (v, p, q) => (next, r, s) {{
                t = MatMul(p, w)  r = Add(v, t)  next = Tanh(r)  s = Mul(next, q)
            }}>(h, x, u)
    }}""")
    check(scanning, {"n": 5, "m": 2}, {"n": 40, "m": 3})


@slow
def test_sequences_and_optionals():
    listing = model(
        """(float[n, 5] x, int64 k) => (float[n, a] y, float[n] p, float[5] q,
            float[b, 5] z, bool has, seq(float) parts) {
        parts = SplitToSequence<axis=1>(x, two)
        fewer = SequenceErase(parts, zero)
        more = SequenceInsert(fewer, x, one)
        wrapped = Optional(more)
        has = OptionalHasElement(wrapped)
        back = OptionalGetElement(wrapped)
        y = ConcatFromSequence<axis=-1>(back)
        columns = SplitToSequence<axis=1, keepdims=0>(x)
        p = SequenceAt(columns, k)
        rows = SplitToSequence<keepdims=0>(x)
        q = SequenceAt(rows, k)
        mapped = SequenceMap<body = b (float[5] r) => (float[5] e) { e = Exp(r) }>(rows)
        z = ConcatFromSequence<axis=0, new_axis=1>(mapped)
    }""",
        two=np.array(2),
    )
    check(listing, {"n": 3}, {"n": 6, "k": np.array(-2)})


def test_an_output_may_not_be_a_sequence_of_unknown_length():
    with pytest.raises(rushlight.UnsupportedError, match="length is not a constant"):
        rushlight.export(model("(float[n] x) => (seq(float) y) { y = SplitToSequence(x) }"))


@pytest.mark.slow
def test_a_split_into_as_many_equal_pieces_as_a_size_says():
    """TorchScript's exporter writes `repeat_interleave` so."""
    text = """(float[n] x, int64[n] counts) => (y) { s = Shape(x) n = Size(x)
        ones = ConstantOfShape<value = int64[1] {1}>(s) none = SequenceEmpty()
        xs = SplitToSequence(x, ones) ks = SplitToSequence(counts, ones)
        all = Loop(n, , none) <body = g(int64 i, bool go, seq(float[?]) made) => (bool on, more) {
            item = SequenceAt(xs, i) k = SequenceAt(ks, i) wide = Expand(item, k)
            more = SequenceInsert(made, wide) on = Identity(go) }>
        y = ConcatFromSequence<axis=0>(all) }"""
    check(model_of(text), {"n": 1}, {"n": 7})
