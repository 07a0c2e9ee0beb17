"""`rushlight.fx` and `export_and_import`, called as torch-mlir's users call them."""

import enum
import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from consumers import iree
from exporting import check_text
from iree.compiler import compile_str, ir, passmanager
from iree.runtime import load_vm_flatbuffer
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import rushlight
from rushlight import fx
from rushlight.frontend.torch.export import mlir_module
from rushlight.frontend.torch.export.torch_dialect import dialect_ops

OutputType = enum.Enum("OutputType", "TORCH LINALG_ON_TENSORS TOSA STABLEHLO RAW")


class Model(nn.Linear):
    def forward(self, x, shift):
        return F.silu(super().forward(x)).flatten(0, 1) + shift


@pytest.mark.parametrize(
    ("output_type", "dialect"),
    [
        ("raw", "torch"),
        (fx.OutputType.TORCH, "torch"),
        ("linalg-on-tensors", "linalg"),
        (OutputType.STABLEHLO, "stablehlo"),
        ("TOSA", "tosa"),
    ],
)
def test_each_output_type_runs(output_type, dialect):
    model, calls = Model(4, 3), [(torch.randn(n, 2, 4), torch.randn(3)) for n in (2, 5)]
    shapes = {"x": {0: torch.export.Dim("n")}, "shift": None}
    module = rushlight.export_and_import(
        model, calls[0][0], output_type=output_type, dynamic_shapes=shapes, shift=calls[0][1]
    )
    printed = io.StringIO()
    module.operation.print(file=printed)
    assert str(module) == module.operation.get_asm() == printed.getvalue()
    check_text(str(module), dialect, model, *calls)


def test_the_function_name_decompositions_and_legal_ops():
    model, args = Model(4, 3), (torch.randn(2, 2, 4), torch.randn(3))
    text = rushlight.export_and_import(
        model,
        *args,
        output_type="torch",
        func_name="forward",
        decomposition_table={torch.ops.aten.silu.default: lambda x: x * x.sigmoid()},
        backend_legal_ops=["aten.linear"],
    )
    assert all(f"torch.aten.{op}" in text for op in ("linear", "sigmoid"))
    assert "torch.aten.silu" not in text
    check_text(text, "torch", model, args, run=iree(text, "torch", entry="forward"))


@pytest.mark.parametrize(
    "given",
    [
        {"hooks": object()},
        {"fx_importer": object()},
        {"enable_ir_printing": True},
        {"allow_non_finites": False},
        {"output_type": "llvm"},
        {"decomposition_table": ["silu"]},
        {"decomposition_table": [torch.ops.aten.mm]},
    ],
)
def test_what_is_not_honoured_is_refused_by_name(given):
    for home in (rushlight, fx):
        with pytest.raises(rushlight.InputError, match=next(iter(given))):
            home.export_and_import(nn.ReLU(), torch.ones(1), **given)


def test_the_listed_ops_are_in_the_dialect():
    context = ir.Context()
    context.load_all_available_dialects()
    assert [
        name for name in dialect_ops() if not context.is_registered_operation(f"torch.{name}")
    ] == []


def ops_in(module):
    return set(re.findall(r"torch\.aten\.([\w.]+)", str(module)))


def test_a_table_takes_the_place_of_our_decompositions():
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    model, x, aten = model.append(nn.SiLU()).eval(), torch.randn(2, 2, 2, 2), torch.ops.aten
    whole = fx.export_and_import(model, x, decomposition_table=[])
    assert ops_in(whole) == {"conv2d", "batch_norm", "flatten.using_ints", "linear", "silu"}
    check_text(str(whole), "torch", model, (x,))
    listed = ops_in(fx.export_and_import(model, x, decomposition_table=[aten.silu, aten.linear]))
    assert {"conv2d", "sigmoid", "addmm"} <= listed and not listed & {"silu", "linear"}


def test_an_op_that_stays_outside_the_contract_is_named():
    with pytest.warns(UserWarning, match=r"aten.lgamma.default, at .*test_torch_mlir.py") as seen:
        fx.export_and_import(lambda x: x.lgamma(), torch.ones(2), output_type="torch")
    assert [x.filename for x in seen] == [__file__]


@pytest.mark.parametrize("output_type", ["raw", pytest.param("torch", marks=pytest.mark.slow)])
def test_symbolic_shape_expressions(output_type):
    def function(x, y):
        return torch.cat([x, x, y]).relu()

    shapes = [{0: torch.export.Dim("n", min=3, max=9)}, {0: torch.export.Dim("m")}]
    calls = [(torch.randn(n, 2), torch.randn(m, 2)) for n, m in ((3, 4), (5, 2))]
    settings = {"dynamic_shapes": shapes, "import_symbolic_shape_expressions": True}
    text = str(fx.export_and_import(function, *calls[0], output_type=output_type, **settings))
    assert 'torch.symbolic_int "n" {min_val = 3, max_val = 9}' in text
    assert text.count("torch.bind_symbolic_shape") == 4
    assert "affine_map<()[s0, s1] -> (s0 + s1 * 2, 2)>" in text
    check_text(text, "torch", function, *calls)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_graph_from_torch_compile(dynamic):
    model, modules = Model(4, 3), []

    def function(x, shift, scale):
        return model(x, shift) * scale

    def backend(graph, _examples):
        modules.append(fx.stateless_fx_import(graph, output_type="torch", model_name="step"))
        flags = {"target_backends": ["llvm-cpu"], "extra_args": ["--iree-llvmcpu-target-cpu=host"]}
        binary = compile_str(str(modules[-1]), **flags)
        step = load_vm_flatbuffer(binary, driver="local-sync").step

        def run(*args):
            given = (x.detach().numpy() if torch.is_tensor(x) else x for x in args)
            return [torch.tensor(step(*given).to_host())]

        return run

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        for n in (5, 7)[: 1 + dynamic]:
            args = torch.randn(n, 2, 4), torch.randn(3), 0.5
            torch.testing.assert_close(compiled(*args), function(*args))
    assert len(modules) == 1


def test_a_graph_from_make_fx():
    def function(x, _unused, weight):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad((x @ weight + torch.tensor([1.0, 2.0])).tanh().sum(), x)

    calls = [(torch.randn(n, 4), torch.ones(1), torch.randn(4, 2)) for n in (3, 5)]
    graph = make_fx(function, tracing_mode="symbolic")(*calls[0])
    text = str(fx.stateless_fx_import(graph, "linalg-on-tensors"))
    check_text(text, "linalg", function, *calls)
    with pytest.raises(rushlight.InputError, match="does not record the type of input_1"):
        fx.stateless_fx_import(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())))


def test_passes_run_on_the_module():
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    real, text = fx.export_and_import(model, x), rushlight.export_and_import(model, x)
    assert isinstance(real, ir.Module) and isinstance(text, str)
    for module in (real, text):
        assert module.operation.verify() and "torch.aten.addmm" in str(module)
        assert "__elided__" in module.operation.get_asm(large_elements_limit=8)
        assert '"func.func"' in module.operation.get_asm(print_generic_op_form=True)
        pipeline = "builtin.module(func.func(torch-decompose-complex-ops))"
        passmanager.PassManager.parse(pipeline, module.context).run(module.operation)
        assert "torch.aten.addmm" not in f"{module}"
        module.operation.write_bytecode(stream := io.BytesIO())
        assert ir.Module.parse(stream.getvalue(), module.context).operation.verify()
    assert pickle.loads(pickle.dumps(text)) == str(text)


def test_without_bindings_options_are_honoured_on_the_text_or_named(monkeypatch):
    monkeypatch.setattr(mlir_module, "_BINDINGS", ())
    name = 'dense<[1, 2]> : tensor<9xf32> loc("x")'
    operation = fx.export_and_import(nn.Linear(8, 3), torch.ones(8), func_name=name).operation
    short = operation.get_asm(large_elements_limit=3, enable_debug_info=False)
    (function,) = (module := ir.Module.parse(short, ir.Context())).body.operations
    assert function.name.value == name and module.operation.verify()
    assert short.count("__elided__") == 1 and "#loc" not in short and "#loc" in operation.get_asm()
    assert operation.get_asm(True) == str(operation).encode()
    for option in ("print_generic_op_form", "colour"):
        with pytest.warns(UserWarning, match=option):
            operation.print(file=io.StringIO(), **{option: True})
    for call in (operation.verify, lambda: operation.write_bytecode(io.BytesIO())):
        with pytest.raises(rushlight.UnsupportedError, match="needs MLIR's Python bindings"):
            call()
