"""What `compat` assumes of PyTorch. A failure here names the thing that has changed."""

import ast
import io
import json
import logging
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing._internal.distributed.fake_pg import FakeStore

import rushlight
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import aten, for_compile, for_export, for_lazy
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.rules.registry import rule

PACKAGE = Path(compat.__file__).parent


def test_private_pytorch_is_used_in_compat_alone():
    # An operator's name may start with an underscore and still be part of every exported graph.
    private = re.compile(
        r"\btorch(?!\.ops\.)(\.\w+)*\._(?!_)\w+|^ *from torch[\w.]* import .*\b_", re.MULTILINE
    )
    sources = Path(rushlight.__file__).parent.rglob("*.py")
    assert {path.parent for path in sources if private.search(path.read_text("utf-8"))} == {PACKAGE}


def test_every_name_in_compat_has_a_contract_here():
    nodes = [x for path in PACKAGE.glob("*.py") for x in ast.parse(path.read_text("utf-8")).body]
    names = {x.name for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef)}
    assigned = (y for x in nodes if isinstance(x, ast.Assign | ast.AnnAssign) for y in ast.walk(x))
    names |= {x.id for x in assigned if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    tested = set(re.findall(r"\b(?:compat|for_\w+)\.(\w+)", Path(__file__).read_text("utf-8")))
    assert {name for name in names if not name.startswith("_")} - tested == set()


@pytest.mark.parametrize(
    ("change", "turned_off"),
    [
        ("del torch._subclasses.fake_tensor.UnsupportedOperatorException", {"lazy tensors"}),
        pytest.param(
            "torch.export.ExportedProgram._guards_code = property(None, lambda *_: None)",
            {"export and load", "linalg text", "stablehlo text", "tosa text", "torch text"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_change_turns_off_one_way_in_alone(change, turned_off):
    code = f"""
import torch, torch._dynamo.utils
{change}
from rushlight.tools.command import main
main(["doctor", "--json"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and set(report["failed"]) == turned_off
    for name in turned_off:
        assert re.search(
            "is turned off.*(OperatorException|ExportedProgram)", report["checks"][name]
        )


def test_needed_by_names_the_way_in_and_the_cause():
    with (
        pytest.raises(rushlight.UnsupportedError, match=r"x is turned off.*gone"),
        compat.needed_by("x"),
    ):
        torch.gone()


def test_a_rule_for_an_op_that_is_absent_is_unused():
    before, absent = dict(RULES), compat.Ops(torch.ops.aten).no_such_op
    rule(absent, absent.default)(lambda x: x)
    assert isinstance(absent, compat.Absent) and before == RULES


def test_no_op_is_absent_from_the_pinned_version():
    """Or a misspelt name would pass for one."""
    pinned = re.search(
        "^torch==(.*)", (PACKAGE.parents[4] / "constraints.txt").read_text("utf-8"), re.M
    )[1]
    sources = "".join(path.read_text("utf-8") for path in PACKAGE.parent.rglob("*.py"))
    names = set(re.findall(r"\baten\.(\w+)", sources))
    absent = {name for name in names if isinstance(getattr(compat.aten, name), compat.Absent)}
    assert len(names) > 100 and (not absent or torch.__version__.split("+")[0] != pinned)


class Seen(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def dynamo_graph(function, *args, **settings):
    graphs = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda g, _: graphs.append(g) or g, **settings)(*args)
    return graphs[0].graph


def targets(graph):
    return [node.target for node in graph.nodes]


def exported(function, *args, **settings):
    module = type("Module", (nn.Module,), {"forward": staticmethod(function)})()
    return torch.export.export(module, args, **settings)


@pytest.fixture
def env():
    return for_lazy.new_shape_env()


@pytest.fixture
def n(env):
    return for_lazy.new_integer(env, "n", 5, is_size=True)


@pytest.fixture
def traced(env):
    with compat.tracing(compat.fake_mode(env), compat.CPU):
        yield


# Ops


def test_a_schema_gives_names_writes_and_where_symbols_may_go():
    x, dim, index = compat.schema(aten.select.int).arguments
    assert dim.name == "dim" and not x.alias_info.is_write
    assert compat.schema(aten.relu_.default).arguments[0].alias_info.is_write
    assert for_lazy.takes_symbols(index.real_type) and not for_lazy.takes_symbols(dim.real_type)


def test_a_custom_op_holds_its_overload():
    op = torch.library.custom_op(
        "contract::a", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert compat.as_operator(op) is torch.ops.contract.a.default


def test_composite_ops_are_known_and_can_be_called_in_pieces():
    assert compat.is_composite(aten.linear.default) and not compat.is_composite(aten.mm.default)
    x = torch.ones(2, 2)
    with Seen() as seen:
        compat.call_composite(aten.linear.default, (x, x), {})
    assert aten.mm.default in seen.ops


def test_the_references_are_among_the_decompositions():
    assert compat.decomposition(aten.hardtanh.default)(torch.tensor(3.0)) == 1
    assert compat.decomposition(aten.mm.default) is None


def test_how_eager_scales_the_gradient_of_a_bag():
    table = torch.ones(2, 1, requires_grad=True)
    F.embedding_bag(
        torch.tensor([[0, 0, 1]]), table, scale_grad_by_freq=True, mode="sum"
    ).backward()
    assert table.grad[1] == (1 if compat.counts_each_id_of_a_bag() else 0.5)


def test_collectives_have_their_namespace_and_any_tensor_can_be_waited_for():
    assert torch.ops._c10d_functional.all_reduce.default.namespace in compat.COLLECTIVES
    assert compat.waited_for(torch.ones(1)) == 1


# Tensors


def test_empty_strided_takes_a_shape_strides_and_a_dtype():
    x = compat.empty_strided((2, 3), (1, 2), torch.int8)
    assert (x.shape, x.stride(), x.dtype, x.device) == ((2, 3), (1, 2), torch.int8, compat.CPU)


def test_views_share_a_storage_and_a_version():
    x = torch.zeros(4)
    x[1:].add_(1)
    assert compat.version(x) == 1 and compat.versions([x]) == [1]
    with torch.inference_mode(), pytest.raises(RuntimeError):
        compat.versions([torch.zeros(4)])
    assert compat.share_storage(x, x[2:]) and not compat.share_storage(x, x.clone())


def test_which_tensors_are_plain_memory():
    x = torch.ones(2, dtype=torch.complex64)
    others = [x.to_sparse(), x.real.to_mkldnn(), torch.nested.as_nested_tensor([x])]
    for transform in (torch.vmap, torch.func.functionalize, torch._vmap_internals._vmap):
        transform(lambda y: others.append(y) or y)(x)
    assert compat.is_strided(x) and not any(map(compat.is_strided, others))
    flipped = compat.set_math_bits(x * 1j, is_conj=True, is_neg=True)
    assert flipped.is_conj() and flipped.is_neg() and flipped.tolist() == [1j, 1j]


def test_a_jagged_tensors_ragged_size_is_a_symbol():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(5)], layout=torch.jagged)
    graph = dynamo_graph(torch.neg, rows, dynamic=True)
    sizes = compat.example_value(graph.output_node().args[0][0]).shape
    env = compat.shape_env_of(sizes)
    assert [compat.is_ragged(env, compat.expression(n)) for n in sizes] == [False, True]


def test_writes_within_dispatch_can_be_counted_and_any_write_undone():
    class Counting(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            x.add_(1)
            with for_lazy.counting_writes():
                x.add_(1)
            return op(*args)

    x = torch.zeros(2)
    with Counting():
        x.neg()
    assert compat.version(x) == 1
    for_export.undo_write(x, torch.zeros(2), 0)
    assert compat.version(x) == 0 and not x.any()


def test_autocast_and_the_profiler_can_be_seen_and_set():
    with torch.autocast("cpu"), compat.without_autocast():
        assert not torch.is_autocast_enabled("cpu")
    with torch.profiler.profile():
        assert compat.is_profiling()
    assert not compat.is_profiling()


def test_a_gpu_is_traced_without_cudnn():
    with compat.without_vendor_ops(torch.device("cuda")):
        assert not torch.backends.cudnn.enabled and not torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cudnn.enabled


# Fake tensors and symbols


def test_tracing_sees_composite_ops_whole_on_fake_tensors(traced, n):
    x = torch.empty(n, 3)
    with Seen() as seen:
        y = F.linear(x, x)
    assert seen.ops[0] is aten.linear.default and for_export.is_fake(y)
    assert isinstance(y.shape[1], compat.NUMBERS) and compat.shape_env_of([y]) is n.node.shape_env


def test_a_fake_tensor_may_stand_for_a_constant(traced):
    constant, unknown = torch.tensor(2.0), torch.empty(3)
    with compat.real_tensors():
        assert not for_export.is_fake(torch.ones(1))
        assert compat.known_value(constant) == 2 and compat.known_value(unknown) is None


def test_what_depends_on_data_gets_a_fresh_symbol_or_a_known_error(traced, env):
    with compat.fresh_symbols(env) as made:
        count = torch.empty(4).nonzero().shape[0]
    assert made == {compat.expression(count)} and compat.hint(count) is None
    assert compat.has_unbacked_sizes([torch.empty(count)])
    assert not compat.has_unbacked_sizes((torch.empty(3), None))
    with pytest.raises(compat.DATA_DEPENDENT):
        bool(count > 2)
    assert isinstance(for_lazy.new_float(env), torch.SymFloat)


def test_wrong_decompositions_are_python_kernels_that_can_be_set_aside():
    op = aten.upsample_nearest2d.default
    before = dict(op.py_kernels)
    with compat.without_wrong_decompositions():
        assert op.py_kernels.keys() < before.keys()
    assert op.py_kernels == before


def test_a_symbol_has_a_range_and_a_hint(env, n):
    symbol = compat.expression(n)
    low, high, hint = compat.symbol_facts(env, symbol)
    assert (low, hint) == (2, 5) and high > 2**40
    assert compat.is_never_negative(env, symbol - 2) and not compat.is_never_negative(
        env, symbol - 3
    )
    assert compat.size_hint(compat.symbolic_int(env, 2 * symbol + 1)) == 11


def test_expressions_are_evaluated_and_printed_as_python(n):
    symbol, expression = compat.expression(n), compat.expression((n - 9) // 2 + torch.sym_max(n, 7))
    assert compat.evaluate(expression, {symbol: 4}) == 4
    assert eval(compat.python_text(expression), {str(symbol): 4}) == 4


def test_guards_are_kept_and_equal_symbols_are_replaced(env, n):
    m = for_lazy.new_integer(env, "m", 5, is_size=True)
    symbols = {compat.expression(n), compat.expression(m)}
    assert n < 9 and n == m
    assert sympy.Lt in map(type, compat.guards_of(env))
    assert len({for_export.replaced(env, symbol) for symbol in symbols}) == 1
    assert {compat.spellings(x)[1] for x in (n, m)} == symbols


# Dynamo's graphs


def test_dynamo_spells_modes_as_calls():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            torch._C._log_api_usage_once("a")
            return x @ x

    known = {compat.SET_GRAD_ENABLED, compat.ENTER_AUTOCAST, compat.EXIT_AUTOCAST}
    called = {x for x in targets(dynamo_graph(function, torch.ones(2, 2))) if callable(x)}
    assert known <= called and len(called - known - {*compat.IGNORED_CALLS}) == 1


def test_dynamo_spells_control_flow_as_higher_order_ops():
    def function(x):
        y = torch.cond(x > 0, torch.sin, torch.cos, [x])
        return torch.while_loop(lambda y: y < 3, lambda y: (y + 1,), (y,))

    assert {compat.COND, compat.WHILE_LOOP} <= {*targets(dynamo_graph(function, torch.tensor(1.0)))}


def test_dynamo_tells_weights_from_other_inputs_and_leaves_examples():
    layer = nn.Linear(2, 3, bias=False)
    graph = dynamo_graph(lambda x: layer(x), torch.ones(2))
    inputs = graph.find_nodes(op="placeholder")
    assert {compat.example_value(x).dim(): for_compile.is_weight(x) for x in inputs} == {
        2: True,
        1: False,
    }
    (call,) = graph.find_nodes(op="output")[0].all_input_nodes
    assert for_compile.starts_or_extends_autograd(compat.example_value(call), call, True)


def test_a_dynamic_float_arrives_as_a_tensor_that_knows_its_item():
    items = []

    def backend(module, _):
        inputs = map(compat.example_value, module.graph.find_nodes(op="placeholder"))
        items.extend(
            compat.hint(y) for y in map(compat.item_of_scalar_input, inputs) if y is not None
        )
        return module

    torch.compile(lambda x, scale: x * scale, backend=backend, dynamic=True)(torch.ones(2), 0.25)
    assert items == [0.25]


def test_the_profiler_and_forward_mode_observe_calls():
    for observer in (torch.profiler.profile(), torch.autograd.forward_ad.dual_level()):
        assert not compat.is_observed()
        with observer:
            assert compat.is_observed()


def test_dual_tensors_are_recognised():
    x = torch.ones(2)
    with torch.autograd.forward_ad.dual_level():
        assert for_compile.has_tangents([torch.autograd.forward_ad.make_dual(x, x)])
        assert not for_compile.has_tangents([x])


def test_aot_autograd_gives_two_graphs_and_says_what_is_written():
    graphs, writes = [], []

    def backend(module, inputs):
        run, written = for_compile.through_aot_autograd(
            module, inputs, lambda g, _: graphs.append(g) or (lambda args: g(*args))
        )
        writes.append(written)
        return run

    x, counter = torch.ones(2, requires_grad=True), torch.zeros(2)
    torch.compile(lambda x, y: (x * 3, y.add_(1))[0], backend=backend)(x, counter).sum().backward()
    assert (len(graphs), writes, x.grad[0], counter[0]) == (2, [{1}], 3, 1)


def test_the_shortcut_gives_aot_autograds_results_and_saves_what_it_saves(monkeypatch):
    passes = for_compile.Passes()
    monkeypatch.setattr(for_compile, "Passes", lambda: passes)

    def backend(module, inputs):
        return for_compile.through_aot_autograd(module, inputs, lambda g, _: lambda x: g(*x))[0]

    x = torch.ones(2, requires_grad=True)
    compiled = torch.compile(lambda x, y: (x * y).exp(), backend=backend)
    results = []
    for _ in range(3):
        results.append(compiled(x, torch.tensor([2.0, 3])))
        (gradient,) = torch.autograd.grad(results[-1].sum(), x, retain_graph=True)
        assert torch.equal(gradient, results[-1] * torch.tensor([2, 3]))
    first, last = results[0].grad_fn, results[-1].grad_fn
    assert passes.has_gradient == [True, False]
    assert issubclass(last._forward_cls, first._forward_cls)
    assert (type(last) is not type(first)) == torch.__version__.startswith("2.13.")
    assert all(map(torch.equal, first.saved_tensors, last.saved_tensors))


def test_the_minimum_cut_saves_less_and_no_input_that_eager_does_not(monkeypatch):
    cuts, cut = [], for_compile.by_minimum_cut
    monkeypatch.setattr(
        for_compile, "by_minimum_cut", lambda *x, **y: cuts.append(1) or cut(*x, **y)
    )

    def backend(module, inputs):
        return for_compile.through_aot_autograd(module, inputs, lambda g, _: lambda x: g(*x))[0]

    leaf = torch.ones(99, requires_grad=True)
    result = torch.compile(lambda x: (x * 2).sin().cos().exp(), backend=backend)(x := leaf + 0)
    assert cuts and len(result.grad_fn.saved_tensors) == 2  # Eager saves three.
    x.add_(1)
    gradients = (torch.autograd.grad(y.sum(), leaf) for y in (result, (leaf * 2).sin().cos().exp()))
    assert torch.equal(next(gradients)[0], next(gradients)[0])


def test_attention_can_be_traced_as_something_else():
    seen, mode = [], compat.fake_mode(None)

    def instead(*args):
        seen.append(args[3:])
        return args[0].long() if args[5] else NotImplemented

    with (
        compat.traced_as(torch.ops.aten.scaled_dot_product_attention.default, instead),
        compat.tracing(mode, compat.CPU, whole=False),
    ):
        x = torch.empty(1, 2, 3, 4)
        dtypes = [F.scaled_dot_product_attention(x, x, x, is_causal=y).dtype for y in (True, False)]
    assert dtypes == [torch.int64, torch.float32] and seen[0] == (None, 0.0, True, None, False)


def test_a_size_that_goes_through_a_float_is_evaluated():
    def function(x):
        return x.new_ones(3, math.ceil(x.shape[0] / 32) * 32)

    compiled = torch.compile(function, backend="rushlight", dynamic=True, fullgraph=True)
    assert [compiled(torch.ones(n)).shape[1] for n in (40, 70)] == [64, 96]


def test_graph_breaks_are_listed_with_the_users_stack():
    def function(x):
        y = x + 1
        os.getpid()
        return y + 1

    with for_compile.graph_breaks() as breaks:
        for_compile.compiled_apart(torch.compile(function), lambda module, _: module)(torch.ones(1))
    ((reason, stack),) = breaks
    assert "getpid" in reason and stack[-1].filename == __file__


# Export


def test_export_wraps_modes_around_regions():
    def function(x):
        with torch.no_grad():
            y = x + 1
        with torch.autocast("cpu"):
            return y @ y

    found = targets(exported(function, torch.ones(2, 2)).graph)
    assert compat.WITH_GRAD_MODE in found and compat.WITH_AUTOCAST in found


def test_export_keeps_names_and_guards_and_can_learn_more():
    def function(x, y):
        return x + 1 if x.shape[0] > y.shape[0] else x

    shapes = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    program = exported(function, torch.ones(5), torch.ones(3), dynamic_shapes=shapes)
    assert any("L['x']" in x and "L['y']" in x for x in for_export.exported_guards(program))
    program = exported(lambda x: x + 1, torch.ones(5), dynamic_shapes=[{0: Dim("rows")}])
    x = compat.example_value(next(iter(program.graph.nodes)))
    env = compat.shape_env_of([x])
    assert for_export.dim_names(env) == {compat.expression(x.shape[0]): "rows"}
    count = len(compat.guards_of(env))
    own = for_export.own_shape_env(env)
    assert compat.in_shape_env(x.shape[0], own) < 100
    assert (len(compat.guards_of(own)), len(compat.guards_of(env))) == (count + 1, count)
    with for_export.without_libraries():
        assert not torch.backends.mkldnn.enabled


def test_export_makes_a_fake_of_a_view_with_as_strided():
    frames = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.as_strided:
                frames.append(sys._getframe(1))
            return function(*args, **kwargs or {})

    with Watch():
        exported(lambda x: x.as_strided([2], [1]), torch.ones(3, 4)[:, 1])
    assert {*map(for_export.is_making_fakes, frames)} == {False, True}


def test_a_loaded_size_can_be_taken_to_be_at_least_two():
    program = exported(lambda x: x + 1, torch.ones(5), dynamic_shapes=[{0: Dim("rows")}])
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    x = compat.example_value(next(iter(loaded.graph.nodes)))
    for_export.assume_at_least_two(x.shape[0])
    assert x.shape[0] != 1
    assert not compat.guards_of(compat.shape_env_of([x]))
    assert [span.lower for span in loaded.range_constraints.values()] == [0]


def test_export_keeps_the_lines_of_a_function_called_forward():
    def forward(x):
        return x.sin()

    assert "x.sin()" in list(exported(forward, torch.ones(1)).graph.nodes)[1].meta["stack_trace"]


def test_export_writes_an_assignment_to_a_buffer_as_a_last_copy():
    class Counter(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            self.last.copy_(x * 2)
            return x + 1

    owner, module = nn.Module(), Counter()
    for name in ("total", "last"):
        owner.register_buffer(name, torch.zeros(1))
    for_export.share_contents(module, owner)
    nodes = torch.export.export(module, (torch.ones(1),)).graph.nodes
    assert [x.args[0].name for x in nodes if compat.assigns_buffer(x)] == ["b_total"]


# Lazy tensors


class Wrapper(torch.Tensor):
    __torch_function__ = for_lazy.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op


def test_a_wrapper_may_be_on_the_lazy_device_and_count_as_a_parameter():
    x = for_lazy.make_wrapper(Wrapper, (2, 3), device="lazy")
    assert x.device.type == "lazy" and not isinstance(x, nn.Parameter)
    setattr(x, for_lazy.PARAMETER_MARK, True)
    assert isinstance(x, nn.Parameter)


def test_data_can_be_replaced_and_hooks_attached_again():
    x, y, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    x.register_hook(seen.append)
    for_lazy.DATA.__set__(y, torch.zeros(()))
    for_lazy.attach_hooks(y, x)
    (y * 3).backward()
    assert y == 0 and seen == [3]


def test_modes_and_transforms_are_noticed():
    seen = [for_lazy.is_transformed()]
    for context in (Seen(), torch.autograd.forward_ad.dual_level()):
        with context:
            seen.append(for_lazy.is_transformed())
    torch.func.vmap(lambda x: seen.append(for_lazy.is_transformed()) or x)(torch.ones(1))
    assert seen == [False, True, True, True]


def test_a_function_is_told_which_gradients_are_wanted():
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y, z, _: x + y + z)

        @staticmethod
        def backward(ctx, grad):
            seen.append(for_lazy.wanted_gradients(ctx))
            return grad, grad, grad, None

    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    torch.autograd.grad(Add.apply(x, torch.ones(()), y, None), y)
    Add.apply(x * 2, torch.ones(()), y, None).backward()
    assert seen == [[False, False, True, False], [True, False, True, False]]


def test_plain_dispatch_leaves_every_mode():
    with Seen() as seen, torch.inference_mode(), torch.autocast("cpu"), for_lazy.plain_dispatch():
        with for_lazy.default_dtype(torch.float64):
            assert torch.ones(1).dtype is torch.float64
        y = torch.ones(2, 2) @ torch.ones(2, 2)
    assert not seen.ops and not y.is_inference() and y.dtype is torch.float32
    with for_lazy.plain_dispatch():
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()


def test_an_op_with_no_fake_kernel_raises_and_is_kept_out_of_the_log(env):
    library = torch.library.Library("contract", "FRAGMENT")
    library.define("b(Tensor x) -> Tensor")
    library.impl("b", torch.sin, "CPU")
    with compat.fake_mode(env), for_lazy.quiet_fakes(), pytest.raises(for_lazy.NO_FAKE_KERNEL):
        assert logging.getLogger("torch._subclasses.fake_tensor").disabled
        torch.ops.contract.b(torch.ones(1))


def test_every_conversion_of_a_module_goes_through_one_method(monkeypatch):
    monkeypatch.setattr(nn.Module, "_apply", nn.Module._apply)
    seen = []
    for_lazy.around_conversions(lambda convert, tables, _: seen.append([*tables[0]]) or convert())
    assert nn.Sequential(nn.Linear(1, 1)).double()[0].bias.dtype is torch.float64
    assert seen == [[], ["weight", "bias"]]


def test_a_size_of_our_own_records_the_guards_that_its_range_leaves_open():
    env = for_export.new_shape_env()
    n, past = (for_export.new_size(env, x, least, 99, 5) for x, least in (("n", 2), ("past", 0)))
    assert n != 1 and n + past > 1 and past < 100 and not compat.guards_of(env)
    assert past != 0 and n == past and len(compat.guards_of(env)) == 2


def test_a_tensor_without_memory_reaches_dispatch_and_libraries_see_an_export():
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: torch.ones(1))

    x = for_export.without_memory(Empty, [1 << 40], torch.int8)
    assert x.dtype is torch.int8 and x.is_cpu and x.neg().shape == (1,)
    with for_export.as_if_exporting():
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
        assert torch.compile(torch.neg, backend=pytest.fail)(torch.ones(1)) == -1
    assert not torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def test_attention_is_random_only_with_dropout():
    graph, aten = torch.fx.Graph(), torch.ops.aten
    flash = aten._scaled_dot_product_flash_attention_for_cpu.default
    calls = (flash, (0, 0, 0)), (flash, (0, 0, 0, 0.5)), (aten.rand.default, ([2],)), (abs, (0,))
    assert [compat.is_random(graph.call_function(*x)) for x in calls] == [False, True, True, False]


def test_a_higher_order_op_has_a_kernel_for_plain_tensors():
    kernel, x = (
        compat.dense_kernel(torch.ops.higher_order.out_dtype),
        torch.ones(2, dtype=torch.int8),
    )
    assert kernel(torch.ops.aten.mul.Tensor, torch.int32, x * 100, x * 3).tolist() == [300, 300]


def test_a_score_function_is_mapped_over_every_position():
    mapped = compat.over_scores(lambda s, b, h, i, j, table: s + table[i] - j, 1, 1)
    got = mapped(torch.ones(1, 1, 2, 3), *map(torch.arange, (1, 1, 2, 3)), torch.tensor([10, 20]))
    assert got.tolist() == [[[[11, 10, 9], [21, 20, 19]]]]


def test_each_op_of_autocast_has_a_kernel_for_gradients():
    x, aten = torch.ones(2, 2, requires_grad=True), torch.ops.aten
    assert aten.add.Tensor not in for_lazy.autocast_ops()
    for op in (aten.mm.default, aten.matmul.default):
        assert op in for_lazy.autocast_ops()
        assert for_lazy.with_autograd(op)(x, x).grad_fn.name() == "MmBackward0"


def test_autocast_takes_one_devices_name_for_anothers(monkeypatch):
    for owner, name in for_lazy._AUTOCAST_FUNCTIONS:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    prepared = []
    for_lazy.alias_autocast_device("meta", "cpu", lambda: prepared.append(1))
    with torch.autocast(device_type="meta"):
        assert torch.is_autocast_enabled("cpu") and torch.is_autocast_enabled("meta")
    assert prepared == [1] and torch.amp.is_autocast_available("meta")


def test_optimisers_ask_two_functions_for_their_devices(monkeypatch):
    lists = [
        (sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices"),
        (sys.modules["torch.optim.adam"], "_get_capturable_supported_devices"),
    ]
    for module in [x for name, x in sys.modules.items() if name.startswith("torch.optim.")]:
        for name in {name for _, name in lists} & vars(module).keys():
            monkeypatch.setattr(module, name, getattr(module, name))
    for_lazy.allow_in_optimisers("meta")
    lists[0][0]._device_dtype_check_for_fused(torch.ones(1, device="meta"))
    assert all(getattr(*pair)()[-1] == "meta" for pair in lists)


def test_a_graphs_nodes_include_those_of_its_branches():
    module = nn.Module()
    module.forward = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])
    program = torch.export.export(module, (torch.ones(2),))
    assert {"sin", "cos", "cond"} <= {x.name for x in compat.all_nodes(program.graph_module)}


def test_a_process_group_is_found_by_its_name():
    assert compat.process_group("none such") is None
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        world = torch.distributed.group.WORLD
        assert compat.process_group(world.group_name) is world is compat.process_group(world)
    finally:
        torch.distributed.destroy_process_group()


def test_a_hollow_tensor_has_no_memory_and_is_no_view():
    x = for_export.hollow_like(torch.empty(2**20, 2**20, device="meta").t())
    assert (x.is_cpu, x.stride(), x.untyped_storage().nbytes(), x._base) == (
        True,
        (1, 2**20),
        0,
        None,
    )


def test_a_program_from_the_meta_device_is_moved_in_a_copy():
    module = nn.Module()
    module.forward = lambda x: torch.ones(2, device=x.device) + x
    program = torch.export.export(module, (torch.ones(2, device="meta"),))
    assert for_export.off_meta(program, for_export.hollow_like).graph_module(torch.ones(2))[
        0
    ].tolist() == [2, 2]
    assert all(x.meta["val"].is_meta for x in program.graph.find_nodes(op="placeholder"))


def test_vmap_is_carried_out_in_a_copy_of_an_exported_program():
    module = nn.Module()
    module.forward = lambda x: torch.vmap(torch.sin)(x)
    program = torch.export.export(module, (torch.ones(2),))
    plain = for_export.without_transforms(program)
    assert [x.name for x in plain.graph.nodes if x.op == "call_function"] == ["sin"]
    assert for_export.without_transforms(plain) is plain and plain.example_inputs
