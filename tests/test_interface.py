"""The interface that commit 36843c1 released. Things may be added here, and nothing changed."""

import inspect
import json
import re

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import rushlight
from rushlight import errors, extend, lazy
from rushlight.tools.command import main

FUNCTIONS = """
    rushlight.explain(source, args=())
    rushlight.export(source, args=(), kwargs=None, *, dynamic_shapes=None, keep=())
    rushlight.export_and_import(f, *args, output_type='raw', dynamic_shapes=None, strict=False,
        experimental_support_mutation=False, decomposition_table=None, func_name='main',
        enable_graph_printing=False, backend_legal_ops=None, **kwargs)
    rushlight.load(path)
    rushlight.verify(source, args=(), target='cpu', *, kwargs=None, quantize=None)
    onnx_backend.prepare(model, device='CPU', *, target=None, **kwargs)
    onnx_backend.run_model(model, inputs, device='CPU', **kwargs)
    onnx_backend.run_node(node, inputs, device='CPU', outputs_info=None, *, opset_version=None,
        **kwargs)
    onnx_backend.is_compatible(model, device='CPU', **kwargs) onnx_backend.supports_device(device)
    lazy.configure(*, target=None, fallback=None, device=None)
    lazy.mark_step() lazy.metrics() lazy.op_by_op()
    lazy.pending(*outputs, arguments=None, model=None, optimizer=None)
    extend.name_of(op) extend.rule(op) extend.to_mlir(graph, dialect, aliases=None)
    target.compile(graph) target.takes(node)
    program.compile(target=None, fallback='error', *, device=None)
    program.specialize(*args, **kwargs) program.quantize(scheme, calibration=None, skip=())
    program.save_mlir(path, dialect, **options) program.save_object(path, cpu=None)
    program.to_mlir(dialect, **options)
    executable.fresh() executable.save(path)
    explanation.save_html(path) explanation.to_dict()
    ops.add(a, b) ops.sub(a, b) ops.mul(a, b) ops.div(a, b) ops.minimum(a, b) ops.maximum(a, b)
    ops.eq(a, b) ops.ne(a, b) ops.lt(a, b) ops.le(a, b) ops.gt(a, b) ops.ge(a, b)
    ops.and_(a, b) ops.or_(a, b) ops.not_(x) ops.select(condition, if_true, if_false)
    ops.neg(x) ops.absolute(x) ops.floor(x) ops.sqrt(x) ops.exp(x) ops.log(x) ops.tanh(x) ops.erf(x)
    ops.convert(x, dtype) ops.full(shape, fill, dtype) ops.iota(shape, axis=0)
    ops.reshape(x, shape) ops.transpose(x, order) ops.broadcast(x, shape) ops.concat(pieces, axis)
    ops.slice_axis(x, axis, start, count, step=1) ops.pad(x, before, after, fill=0)
    ops.gather(x, axes, indices) ops.scatter(x, axes, indices, updates, combiner=None)
    ops.reduce(x, combiner, axes, keep=False) ops.mean(x, axes, keep=False) ops.matmul(left, right)
"""
QUANTISING = "--quantize --calibration --skip"
COMMANDS = {
    "chat": "model_or_file --quantize --system --max-new-tokens --temperature",
    "export": f"model --import --dialect -d --output -o --inline-weights --keep {QUANTISING}",
    "compile": f"model --import --output -o --cpu {QUANTISING}",
    "run": "executable inputs --output -o",
    "bench": "executable inputs --seconds",
    "explain": f"model --import inputs --html {QUANTISING}",
    "verify": f"model --import inputs --target {QUANTISING}",
    "opt": "file --pass -p",
    "doctor": "",
    "cache": "--clear",
}
PRIMITIVES = """abs add and arg_reduce atan2 attention bitcast broadcast ceil concat constant
    convert convolution cos div eq erf exp expm1 floor gather iota le log log1p lt matmul max
    mean_var min mul ne neg not or pad pow reduce reduce_window rem reshape respell reverse round
    scan scatter search_sorted select shift_left shift_right sin size_value slice softmax sort sqrt
    sub tan tanh transpose trunc update_slice xor"""
GRAPH = """\
size n in 2..inf hint 4
late u0 in 0..9 hint 3
input %0: f32[n, 4]
input %1: i64[]
as_size(%1, size=u0)
%2: f32[2*(n // 2), 4] = respell(%0, shape=[2*(n // 2), 4]) at "model.py":3
%3: f32[] = constant(0.5)
%4: f32[u0] = broadcast(%3, shape=[u0])
%5: f32[4] = reduce(%2, combiner="add", axes=[0])
return %4, %5"""


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(3))
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x, count):
        self.calls += 1
        return x * self.weight + self.calls + count


@pytest.fixture(scope="module")
def program():
    shapes = {0: torch.export.Dim("batch")}, torch.export.Dim.DYNAMIC
    return rushlight.export(Counter().eval(), (torch.ones(2, 3), 5), dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def explanation(program):
    return rushlight.explain(program, (torch.ones(2, 3), 5))


def test_functions_take_what_they_took(program, explanation):
    owners = {"rushlight": rushlight, "lazy": lazy, "extend": extend, "ops": extend.ops}
    owners |= {"target": extend.Target(), "program": program, "explanation": explanation}
    owners |= {"executable": program.compile(), "onnx_backend": rushlight.onnx_backend}
    for owner, name, text in re.findall(r"(\w+)\.(\w+)(\((?:[^()]|\(\))*\))", FUNCTIONS):
        signature = inspect.signature(getattr(owners[owner], name))
        bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        assert str(inspect.Signature(bare)) == " ".join(text.split()), f"{owner}.{name}"


def test_the_public_names():
    functions = {"explain", "export", "export_and_import", "generator", "load", "verify"}
    kinds = {"FormatError", "InputError", "RushlightError", "UnsupportedError"}
    assert set(dir(rushlight)) == functions | kinds
    assert all(issubclass(getattr(rushlight, x), rushlight.RushlightError) for x in kinds)
    assert issubclass(errors.FallbackWarning, UserWarning)
    assert dir(lazy) == ["configure", "mark_step", "metrics", "op_by_op", "pending"]
    assert {"OutputType", "export_and_import", "stateless_fx_import"} <= {*dir(rushlight.fx)}
    backend = "is_compatible prepare run_model run_node supports_device"
    assert rushlight.onnx_backend.__all__ == backend.split()
    listed = "DType DeviceTarget Graph Node PRIMITIVES Target Value name_of ops rule to_mlir"
    assert dir(extend) == listed.split()
    assert set(PRIMITIVES.split()) <= extend.PRIMITIVES
    dtypes = "bool i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64"
    dtypes += " f8e4m3fn f8e5m2 f8e4m3fnuz f8e5m2fnuz"
    assert {x.name for x in extend.DType} == {*dtypes.split()}
    assert (extend.Target.primitives, extend.Target.dynamic) == ((), True)


@pytest.mark.parametrize("target", ["cpu", "triton", "reference"])
def test_the_back_ends_name_and_options(target):
    torch.compiler.reset()
    options = {"target": target, "fallback": "error", "freeze": True}
    compiled = torch.compile(lambda x: x + 1, backend="rushlight", options=options, fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [2, 2]


def test_commands_and_flags():
    found = {name: {x for y in c.params for x in y.opts} for name, c in main.commands.items()}
    assert found == {name: {"--json", *flags.split()} for name, flags in COMMANDS.items()}


def test_exit_codes_and_the_commands_json(program, tmp_path, monkeypatch):
    def report(line, code=0):
        result = CliRunner().invoke(main, [*line.split(), "--json"])
        assert result.exit_code == code, result.output
        return set(json.loads(result.stdout)) if code != 2 else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", "cache")
    np.save("x.npy", np.ones((2, 2), "f4"))
    for name, module in (
        ("a", torch.nn.ReLU()),
        ("b", torch.fx.symbolic_trace(lambda x: x.matrix_exp())),
    ):
        torch.export.save(torch.export.export(module, (torch.ones(2, 2),)), f"{name}.pt2")
    assert report("compile a.pt2 -o a.rush") >= {"path", "bytes"}
    assert report("run a.rush x.npy") == {"results"}
    assert report("bench a.rush x.npy --seconds 0") == {"calls", "median_ms", "least_ms"}
    assert report("verify a.pt2") == {"checked"}
    assert report("cache") == {"folder", "entries", "bytes"}
    assert report("run absent.rush", 1) == report("compile b.pt2 -o b", 3) == {"error", "message"}
    report("run", 2)


def test_the_keys_and_fields_of_reports(explanation):
    facts = explanation.to_dict()
    assert [*facts] == ["name", "seconds", "limit", "graphs", "graph_breaks", "fallbacks"]
    assert [*facts["limit"]] == ["cpu", "threads", "flops_per_second", "bytes_per_second"]
    (graph,) = facts["graphs"]
    assert [*graph] == ["steps", "blocks", "in_place", "stages"]
    keys = "number kind loops tiling lines apart after seconds flops bytes text choice"
    assert [*graph["steps"][0]] == keys.split()
    stages = "graph simplify expand lower fuse tile memory llvm object"
    assert [x["name"] for x in graph["stages"]] == stages.split()
    assert [*lazy.metrics()] == ["compilations", "cache_hits", "early_runs", "fallbacks"]
    fields = "checked stage difference op line unspecified layers error"
    assert [*vars(rushlight.verify(torch.nn.ReLU(), (torch.ones(2),)))] == fields.split()


def test_the_graphs_text():
    result = CliRunner().invoke(main, ["opt", "-"], input=GRAPH)
    assert result.output == GRAPH + "\n"


@pytest.mark.parametrize("dialect", ["linalg", "stablehlo"])
def test_the_order_of_mlir_arguments(program, dialect, tmp_path):
    program.save_mlir(tmp_path / "a.mlir", dialect)
    names = re.findall(r"^// (\w+): ", (tmp_path / "a.mlir").read_text("utf-8"), re.MULTILINE)
    assert names == ["x", "count", "calls", "weight"]


def test_the_c_header(program, tmp_path):
    program.save_object(tmp_path / "model.o")
    text = re.sub(
        r"/\*.*?\*/|//[^\n]*", "", (tmp_path / "model.h").read_text("utf-8"), flags=re.DOTALL
    )
    declarations = " ".join(text.split())
    for line in [
        "typedef struct { int64_t n_batch; int64_t n_count; } model_sizes;",
        "typedef struct { int64_t out[2]; } model_shapes;",
        "void model_output_shapes(const model_sizes *sizes, model_shapes *shapes);",
        "#define MODEL_STATE_BYTES 64 void model_reset(void *state);",
        "int64_t model_workspace_bytes(const model_sizes *sizes, int threads);",
        "const char *model_run( const model_sizes *sizes, const float *in_x, float *out,"
        " void *state, void *workspace, int64_t workspace_bytes, int threads);",
    ]:
        assert line in declarations
