"""Small programs of kinds that users of other PyTorch compilers have reported wrong.

Each gives a function and the arguments of two calls, and names the report that it is modelled on.
Build one afresh for each run: some write to their inputs, and some inputs have unusual strides.
"""

import torch
import torch.nn.functional as F
from torch import nn

CASES = []


def case(_report):
    return lambda function: CASES.append(function) or function


NAN, INF = float("nan"), float("inf")


def cycle(values, *shape, dtype=torch.float32):
    """A tensor of this shape, filled by repeating `values`."""
    count = torch.Size(shape).numel()
    return torch.tensor([values[i % len(values)] for i in range(count)], dtype=dtype).reshape(shape)


@case("llvm/torch-mlir#3852")
def merge_two_dynamic_dims():
    def fn(x):
        rows = x.view(-1, 6)
        numbered = rows + torch.arange(rows.shape[0]).unsqueeze(1)
        return numbered, numbered.view(x.shape[1], x.shape[0], 2, 3)

    return fn, [(torch.randn(3, 4, 6),), (torch.randn(5, 7, 6),)]


@case("llvm/torch-mlir#4630")
def backward_stride_off_the_boundary():
    # PyTorch has no negative slice step; these are its two spellings of one.
    def fn(x):
        picks = torch.arange(x.shape[-1] - 2, 0, -3)
        return x.flip(-1)[:, 1:-1:3], x.index_select(-1, picks)

    return fn, [(torch.randn(3, 10),), (torch.randn(4, 14),)]


@case("llvm/torch-mlir#4333")
def cat_onto_rank1_empty_cache():
    def fn(cache, fresh):
        return torch.cat([cache, fresh], dim=-2) * 2

    return fn, [(torch.empty(0), torch.randn(2, 3, 4)), (torch.empty(0), torch.randn(5, 6, 4))]


@case("llvm/torch-mlir#2882")
def broadcast_dim_is_one_only_on_second_call():
    def fn(scores, bias):
        return scores + bias

    return fn, [
        (torch.randn(2, 3, 4), torch.randn(2, 3, 4)),
        (torch.randn(5, 6, 4), torch.randn(5, 1, 4)),
    ]


@case("llvm/torch-mlir#3575")
def remainder_takes_sign_of_divisor():
    def fn(a, b):
        return a % b, torch.fmod(a, b), a % -4

    def args(*shape):
        return (
            cycle([-11, 11, -6, 0, 7, -1, 6], *shape, dtype=torch.int32),
            cycle([3, -3, 5, -2], *shape, dtype=torch.int32),
        )

    return fn, [args(4, 7), args(5, 9)]


@case("llvm/torch-mlir#4701")
def bool_max_and_min():
    def fn(flags):
        return flags.max(), flags.min(), *flags.max(dim=1), *flags.min(dim=0), flags + flags

    def args(*shape):
        return (cycle([False, True, False, False, True], *shape, dtype=torch.bool),)

    return fn, [args(3, 4), args(5, 6)]


@case("llvm/torch-mlir#4428")
def bf16_matmul_needs_wide_accumulator():
    # A bf16 running total of ones sticks at 256; the true totals are exact in bf16.
    def fn(a, b):
        return a @ b

    def args(m, k, n):
        return torch.ones(2, m, k, dtype=torch.bfloat16), cycle([1.0, 2.0, 0.5], n).repeat(
            k, 1
        ).bfloat16()

    return fn, [args(3, 400, 4), args(5, 640, 3)]


@case("llvm/torch-mlir#4056")
def grouped_dilated_conv_then_transposed():
    net = nn.Sequential(
        nn.Conv2d(4, 6, (2, 3), dilation=(2, 1), groups=2),
        nn.ConvTranspose2d(6, 12, (3, 2), stride=2, dilation=(1, 2), groups=3),
    )
    return net.eval(), [(torch.randn(2, 4, 5, 6),), (torch.randn(3, 4, 7, 9),)]


@case("llvm/torch-mlir#4650")
def transposed_conv_output_padding_is_one_sided():
    layer = nn.ConvTranspose2d(3, 2, 4, stride=3, padding=2, output_padding=(2, 1))
    return layer.eval(), [(torch.randn(2, 3, 4, 5),), (torch.randn(4, 3, 6, 7),)]


@case("llvm/torch-mlir#3497")
def scatter_reduce_leaving_out_self():
    # `base` is larger than every source value, and some slots are never written.
    def fn(base, slot, src):
        return (
            base.scatter_reduce(0, slot, src, "amax", include_self=False),
            base.scatter_reduce(0, slot, src, "mean", include_self=False),
            base.scatter_reduce(0, slot, src, "prod", include_self=True),
        )

    def args(slots, n):
        return (
            torch.rand(slots) + 9,
            cycle([3, 0, 3, 1, 3], n, dtype=torch.int64),
            -torch.rand(n) - 0.5,
        )

    return fn, [args(5, 7), args(8, 12)]


@case("llvm/torch-mlir#4307")
def paged_cache_write_with_dynamic_batch():
    def fn(pages, table, blocks):
        pages[table] = blocks
        return pages.sum(-1)

    def args(count, batch):
        table = torch.randperm(count)[: batch * 2].view(batch, 2)
        return torch.randn(count, 3, 4), table, torch.randn(batch, 2, 3, 4)

    return fn, [args(9, 3), args(13, 5)]


@case("llvm/torch-mlir#4714")
def nonzero_of_dynamic_matrix():
    def fn(x):
        where = torch.nonzero(x > 0.25)
        return where, x[where[:, 0], where[:, 1]] * 2

    return fn, [(torch.randn(4, 5),), (torch.randn(6, 7),)]


@case("pytorch/pytorch#198131")
def snapshot_then_update_source():
    def fn(previous, current):
        previous[:] = current[:]
        current.mul_(-3)
        return current.sum(0)

    return fn, [(torch.randn(3, 5), torch.randn(3, 5)), (torch.randn(4, 7), torch.randn(4, 7))]


@case("pytorch/pytorch#177631")
def zero_width_pad_is_still_a_copy():
    def fn(x):
        kept = F.pad(x, (0, 0, 0, 0))
        x[-1] = 50.0
        return kept.sort(dim=0, descending=True).values

    return fn, [(torch.randn(3, 4),), (torch.randn(6, 5),)]


@case("pytorch/pytorch#198270")
def scatter_then_update_from_mirror_image():
    def fn(grid, rows):
        grid[rows] = grid[rows] + 10
        grid.sub_(0.5 * grid.flip(0))
        return grid

    return fn, [
        (torch.randn(6, 5), torch.tensor([4, 0])),
        (torch.randn(9, 18), torch.tensor([1, 8, 3])),
    ]


@case("pytorch/pytorch#191571")
def read_back_totals_of_a_single_segment():
    def fn(values, segment):
        spread = segment[:, None].expand_as(values)
        totals = values.new_zeros(1, values.shape[1]).scatter_add(0, spread, values)
        return values / totals[segment]

    def args(n, width):
        return torch.rand(n, width) + 1, torch.zeros(n, dtype=torch.int64)

    return fn, [args(5, 3), args(11, 6)]


@case("pytorch/pytorch#118266")
def first_nan_wins_argmax_and_argmin():
    def fn(x):
        return x.argmax(1), x.argmin(1), x.amax(1), x.softmax(1)

    def args(rows, cols):
        x = torch.randn(rows, cols)
        x[0, 0] = x[1, 2] = x[1, -1] = x[2, -1] = NAN
        x[2, 1] = x[3, 3] = INF
        x[4] = -INF
        x[5, 0] = -INF
        return (x,)

    return fn, [args(7, 5), args(8, 37)]


@case("pytorch/pytorch#183082")
def flat_argmax_follows_logical_order():
    def fn(x):
        turned = (x * 2).tanh_().permute(2, 0, 1)
        return turned.argmax(), turned.argmin()

    def args(*shape):
        x = torch.rand(shape) - 0.5
        x[0, 1, 2], x[1, 0, 3] = 1.0, -1.0
        return (x,)

    return fn, [args(2, 3, 5), args(4, 6, 7)]


@case("pytorch/pytorch#197434")
def adaptive_max_indices_on_swapped_axes():
    def fn(x):
        return F.adaptive_max_pool2d(x, (3, 2), return_indices=True)

    return fn, [(torch.randn(2, 3, 8, 9).mT,), (torch.randn(3, 2, 7, 11).mT,)]


@case("pytorch/pytorch#105264")
def uint8_wraps_before_widening():
    def fn(x):
        return (x * 3).to(torch.int32), (x - 100) > 150, (-x).sum()

    return fn, [(cycle([0, 86, 129, 255, 99], n, dtype=torch.uint8),) for n in (5, 70)]


@case("pytorch/pytorch#191499")
def byte_extremes_ignore_unused_vector_lanes():
    # Zero is beyond the true extreme on both inputs, so zero-filled lanes show.
    def fn(positive, negative):
        return positive.amin(), positive.argmin(), negative.amax(), negative.argmax()

    def args(n):
        distinct = torch.randperm(n) + 4
        return distinct.to(torch.uint8), (-distinct).to(torch.int8)

    return fn, [args(19), args(45)]


@case("pytorch/pytorch#198057")
def float_remainder_huge_quotient_or_infinite_divisor():
    def fn(a, b):
        return a % b

    def args(n):
        return cycle([3e18, 4.25, -4.25, 6e9, 0.0], n), cycle([7.0, INF, -INF], n)

    return fn, [args(15), args(43)]


@case("pytorch/pytorch#181568")
def explicit_downcast_must_round():
    # Small whole numbers keep the product exact, so only the casts round.
    def fn(x, w):
        exact = x @ w
        return exact.bfloat16() - exact, exact.half().float() - exact

    def args(rows):
        return torch.randint(-90, 90, (rows, 6)).float(), torch.randint(-90, 90, (6, 5)).float()

    return fn, [args(3), args(7)]


@case("pytorch/pytorch#197089")
def variance_far_from_zero():
    def fn(offset, enormous):
        return offset.var(-1), offset.std(), enormous.std(-1)

    def args(rows, cols):
        return torch.randn(rows, cols) + 6e4, torch.randn(rows, cols) * 1e25

    return fn, [args(3, 50), args(4, 300)]


@case("pytorch/pytorch#154703")
def million_term_float32_sum():
    # Broadcasting keeps the inputs tiny; near-equal terms make rounding errors pile up.
    def fn(column, row):
        terms = column + row
        return terms.sum(), terms.mean()

    def args(m, n):
        return 0.1 + torch.rand(m, 1) * 1e-5, torch.rand(n) * 1e-5

    return fn, [args(1000, 1100), args(1300, 900)]


@case("pytorch/pytorch#94775")
def max_pool_ceil_mode_drops_window_past_the_edge():
    def fn(x):
        return (
            F.max_pool2d(x, 2, stride=3, ceil_mode=True),
            *F.max_pool2d(x, 2, stride=2, padding=1, ceil_mode=True, return_indices=True),
        )

    return fn, [(torch.randn(2, 3, 9, 7) - 5,), (torch.randn(3, 2, 10, 12) - 5,)]


@case("pytorch/pytorch#169602")
def pad_length_up_to_a_multiple():
    def fn(x):
        missing = -x.shape[0] % 8
        blocks = torch.cat([x, x.new_ones(missing, x.shape[1])]).view(-1, 8, x.shape[1])
        return blocks.sum(1), x + (3 - x.shape[0]) // 4

    return fn, [(torch.randn(13, 3),), (torch.randn(18, 5),)]


@case("pytorch/pytorch#103963")
def sdpa_with_a_fully_masked_row():
    # Today's eager gives zeros for such a row, not NaN.
    def fn(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    def args(batch, length, depth):
        visible = torch.ones(length, length, dtype=torch.bool).triu(2)
        return *(torch.randn(batch, 2, length, depth) for _ in range(3)), visible

    return fn, [args(3, 5, 4), args(4, 7, 8)]


@case("pytorch/pytorch#194166")
def transform_masked_rows_and_write_back():
    # The second call selects no rows at all.
    def fn(x, chosen):
        picked = x[chosen]
        result = x.clone()
        result[chosen] = picked - picked.sum(0)
        return result, picked

    return fn, [
        (torch.randn(6, 3), cycle([True, False, True], 6, dtype=torch.bool)),
        (torch.randn(9, 4), torch.zeros(9, dtype=torch.bool)),
    ]
