import json
from html.parser import HTMLParser

import pytest
import torch

import rushlight
import rushlight.lazy


def mixed(x, w):
    y = (x @ w).relu()
    z = y.softmax(1)
    torch._dynamo.graph_break()
    return torch.linalg.matrix_exp(z[:8, :8]), z.cumsum(1)


@pytest.fixture(scope="module")
def explanation():
    return rushlight.explain(mixed, (torch.randn(64, 32), torch.randn(32, 48)))


def line(offset):
    return mixed.__code__.co_firstlineno + offset


def test_a_kernel_has_its_lines_its_work_and_why_it_stands_alone(explanation):
    facts = json.loads(json.dumps(explanation.to_dict()))
    product, softmax = facts["graphs"][0]["steps"]
    assert (product["kind"], product["loops"]) == ("matmul", "64x48 over 32")
    assert [(x["number"], x["ops"]) for x in product["lines"]] == [(line(1), ["matmul", "relu"])]
    assert product["flops"] == 2 * 64 * 48 * 32 + 64 * 48
    assert product["bytes"] == 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert [x["code"] for x in softmax["lines"]] == ["z = y.softmax(1)"]
    assert softmax["after"] == 0 and "needs whole rows" in softmax["apart"]
    assert product["seconds"] > 0 and facts["limit"]["flops_per_second"] > 0


def test_the_table_names_graph_breaks_and_fallbacks(explanation):
    breaks, _, fallbacks = str(explanation).partition("Graph breaks:")[2].partition("Run by")
    assert f"{__file__}:{line(3)}" in breaks
    assert f"aten.linalg_matrix_exp.default, at {__file__}:{line(4)}" in fallbacks


def test_layers_share_rows_and_memory_and_the_model_is_left_as_it_was():
    layers = [x for _ in range(4) for x in (torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))]
    model, state = torch.nn.Sequential(*layers), torch.get_rng_state()
    explanation = rushlight.explain(model, (torch.ones(32, 64),))
    assert layers[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())
    (graph,) = explanation.to_dict()["graphs"]
    tenants = [x for block in graph["blocks"] for x in block["tenants"]]
    assert sum(x["bytes"] for x in graph["blocks"]) < sum(x["bytes"] for x in tenants)
    assert str(explanation).count("32x64 over 64") < 4 <= len(graph["steps"])


def test_only_the_branch_that_is_taken_is_shown():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.cumsum(0), (x,))

    program = rushlight.export(function, (torch.ones(8, 8),))
    for sign, there, absent in (1, "matmul", "scan"), (-1, "scan", "matmul"):
        graphs = rushlight.explain(program, (torch.ones(8, 8) * sign,)).to_dict()["graphs"]
        kinds = {step["kind"] for graph in graphs for step in graph["steps"]}
        assert there in kinds and absent not in kinds


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_other_file_and_names_stay_text(tmp_path):
    name = "<script>\"a\" & 'é'\x1b[2J</script>"
    scope = {}
    exec(compile("def forward(self, x): return x.exp() @ x", name, "exec"), scope)
    explanation = rushlight.explain(type(name, (torch.nn.Module,), scope)(), (torch.eye(4),))
    explanation.save_html(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags and all(x.startswith("#") for x in page.links)
    assert name in page.text and "rushlight_run" in page.text and "= matmul(" in page.text
    assert "\x1b" not in str(explanation)


def test_calls_show_up_in_the_profiler():
    x, function = torch.randn(5), lambda x: x.sin() + 1
    compiled = torch.compile(function, backend="rushlight", fullgraph=True)
    exported = rushlight.export(function, (x,)).compile()
    for run in compiled, exported, lambda x: function(x.to("lazy")).cpu():
        run(x), run(x)
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(run(x), function(x))
        assert [event.name for event in profile.events()].count("rushlight") == 1


def test_every_call_starts_from_the_models_own_state():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(2))
            self.register_buffer("place", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.slots[self.place] = x
            self.place = self.place + 1
            return self.slots * 2

    model, args = Cache(), (torch.ones(1),)
    for source in lambda x: model(x), rushlight.export(model, args):
        assert rushlight.explain(source, args).to_dict()["graphs"]
        assert model.place == 0 and not model.slots.any()
