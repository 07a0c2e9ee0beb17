"""Programs whose plainest linalg IREE gets wrong or refuses. Each runs on IREE."""

import pytest
import torch
import torch.nn.functional as F
from exporting import check_export, check_text

import rushlight


def matrices(*shape, offset=0):
    return torch.randn(shape) + offset, torch.randn(shape)


def test_a_loop_carries_several_dynamic_matrices():
    def function(x, y):
        def step(k, a, b):
            return k + 1, b.clone(), a + b

        _, a, b = torch.while_loop(lambda k, *_: k < 3, step, (torch.tensor(0), x, y * 2))
        return a * b

    check_export(function, matrices(3, 4), matrices(5, 7), dialect="linalg")


@pytest.mark.slow
def test_a_branch_gives_several_dynamic_matrices():
    def function(x, y):
        branches = (lambda x, y: (x + y, x * y)), (lambda x, y: (x.clone(), y - 1))
        return torch.sub(*torch.cond(x.sum() > 0, *branches, (x, y)))

    calls = matrices(3, 4, offset=3), matrices(5, 7, offset=3), matrices(5, 7, offset=-3)
    check_export(function, *calls, dialect="linalg")


@pytest.mark.slow
def test_a_loop_starts_from_several_filled_matrices():
    calls = [(torch.randn(n, 1), torch.arange(float(m))) for n, m in [(3, 4), (5, 6)]]
    check_export(torch.special.hermite_polynomial_h, *calls, dialect="linalg", atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_a_loop_carries_a_square_matrix():
    calls = [(torch.randn(b, n, n) + 4 * torch.eye(n),) for b, n in [(2, 3), (3, 5)]]
    check_export(torch.linalg.inv, *calls, dialect="linalg", atol=1e-5, rtol=1e-4)


def put(x, new, *where):
    x = x.clone()
    x[where] = new
    return x


@pytest.mark.parametrize("sides", [[6], pytest.param([6, 9], marks=pytest.mark.slow)])
def test_an_update_leaves_alone_what_else_reads_its_operand(sides):
    def function(x):
        n, every, even = x.shape[0], slice(None), slice(0, None, 2)
        rows = put(torch.zeros(2 * n - 1, n), x, even)
        columns = put(torch.zeros(n, 2 * n - 1), x, every, even)
        y, z, w = x.exp(), x.sin(), x.cos()
        returned = y, put(y, x[:, 1:3], every, slice(2, 4))
        sliced = z[:2].clone(), put(z, x[2:4], slice(2))
        strided = w, put(w, x[:2, :2], slice(1, 5, 3), slice(0, 3, 2))
        return (
            rows,
            columns,
            returned,
            sliced,
            strided,
            x.index_copy(0, x[0, :1].argmax(0, True), x[1:2]),
        )

    check_export(function, *((torch.randn(n, n),) for n in sides), dialect="linalg")


def test_an_argument_that_is_not_mutated_is_not_written_to():
    def function(x, new):
        return put(x, new, slice(None), slice(1, 2))

    program = rushlight.export(function, (torch.ones(3, 4), torch.ones(3, 1)))
    assert "insert_slice" not in program.to_mlir("linalg")


@pytest.mark.slow
def test_strided_updates_keep_their_steps_among_paddings():
    def function(x):
        every, even, wide = slice(None), slice(0, None, 2), F.pad(x, (1, 1, 1, 1))

        def starts(n):
            marked = put(torch.zeros(n, 12), x[0, :1], 1, every)
            return torch.zeros(n + 2, 12), F.pad(x, (4, 4, 0, n - 4)), x.repeat(4, 3)[:n], marked

        rows = [put(start, F.pad(wide, (3, 3)), slice(0, 12, 2)) for start in starts(12)]
        both = [put(start, wide, slice(1, 13, 2), even) for start in starts(13)]
        fresh = (x * 1.5, F.pad(x * 2, (0, 1)), torch.zeros(4, 6))
        return rows, both, [F.pad(put(y, x[:2, :2], even, slice(0, 4, 2)), (2, 2)) for y in fresh]

    check_export(function, (torch.randn(4, 4),), dialect="linalg")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_strided_transposed_convolutions(dtype):
    def function(x, weight):
        settings = [{}, {"dilation": 2}, {"padding": 1, "output_padding": 1}]
        return [F.conv_transpose2d(x, weight, stride=2, **each) for each in settings]

    args = ((torch.randn(shape) * 2).round().to(dtype) for shape in [(2, 3, 8, 8), (3, 4, 3, 3)])
    check_export(function, tuple(args), dialect="linalg")


@pytest.mark.slow
def test_a_window_that_takes_one_place_reads_no_further():
    def function(x):
        image, weight = x[..., None].expand(-1, -1, -1, 3), torch.ones(2, 4, 2)
        pools = F.max_pool1d(x, 3, 3, 1), F.avg_pool2d(image, 2), F.max_pool2d(image, 2, (2, 1))
        return *pools, F.conv1d(x, weight, stride=2)

    check_export(function, (torch.randn(1, 4, 3) + torch.arange(3) * 9,), dialect="linalg")


def test_tangents_near_poles_and_large_powers_keep_their_digits():
    poles = torch.arange(-2000, 2000) * (torch.pi / 2) + torch.randn(4000) * 1e-3
    x = torch.cat([poles, torch.tensor([0.0, -0.0, 1e-30, -1e-4, torch.inf, torch.nan])])
    bases, exponents = torch.logspace(-9, 9, len(x)), torch.rand(len(x)) * 8 - 4
    bases[:4], exponents[:4] = torch.tensor([[3e38, 2, 2, 1e20], [1, 127.5, 300, -30]])

    def function(x, bases, exponents):
        return x.tan(), bases**exponents

    check_export(function, (x, bases, exponents), dialect="linalg", atol=0, rtol=1.3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [[(300, 1001)], [(3,), (100_001,), (70_000,)]])
def test_a_long_sum_is_as_accurate_as_eagers(shapes):
    calls = [(torch.full(shape, 0.1),) for shape in shapes]
    check_export(torch.sum, *calls, dialect="linalg", atol=0, rtol=2e-5)


@pytest.mark.slow
def test_ops_of_many_parts_fit_in_a_kernels_arguments():
    def function(image, grid, s, q):
        sampled = F.grid_sample(image, grid, "bicubic", "reflection", align_corners=False)
        return sampled, torch.special.zeta(s, q)

    def arguments(n):
        grid = torch.rand(2, n, 3, 2) * 2 - 1
        return torch.randn(2, 3, n, 5), grid, torch.rand(n, 1, 3) + 2, torch.rand(4, 3) + 1

    check_export(function, arguments(4), arguments(6), dialect="linalg", atol=1e-4, rtol=1e-4)


def test_every_term_of_a_constant_is_counted():
    def function(x):
        twos = torch.full_like(x, 2)
        return twos.sum(), twos.long().sum(1), F.avg_pool2d(twos[None], 2), x[twos > 0]

    check_export(function, matrices(4, 6)[:1], matrices(7, 9)[:1], dialect="linalg")
    check_export(function, matrices(4, 3)[:1], dialect="linalg")


def test_donation_waits_for_the_readers_of_the_old_values():
    def function(flipped, product, kept, shifted, counted, x):
        old = kept.clone()
        flipped.copy_(flipped.flip(0))
        product.copy_((product @ x).tanh())
        kept[1] = 7
        shifted[:-1] = shifted[1:].clone()
        shifted[-1] = x[0]
        counted.add_(x)
        return old, shifted.sum(0)

    args = tuple(torch.randn(40, 40) for _ in range(6))
    text = rushlight.export(function, tuple(x.clone() for x in args)).to_mlir("linalg", donate=True)
    assert text.count("iree.abi.output") == 1
    check_text(text, "linalg", function, args, mutated=range(5))
