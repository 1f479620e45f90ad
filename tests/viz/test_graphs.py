"""What the viewer says of nodes, kernels, lines and control flow is so."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import normal
from viewing import Page, crossings, needs_graphviz, points_on, recorded, view_script
from webgpu_support import needs_webgpu

from weftgrad import Tensor, TinyJit, checkpoint, cond, custom_gradient, scan, vmap
from weftgrad.viz import layout

pytestmark = [pytest.mark.slow, needs_graphviz]

SHARDED = """\
from weftgrad import Context, Tensor, TinyJit, nn
DEVICES = ("CPU", "CPU:1")
first, second = nn.Linear(64, 128), nn.Linear(128, 10)
weights = nn.state.get_parameters([first, second])
for weight in weights:
    weight.to_(DEVICES)
optimizer = nn.optim.SGD(weights, lr=0.1, momentum=0.9)
@TinyJit
@Context(TRAINING=1)
def step(x, y):
    optimizer.zero_grad()
    x = x.shard(DEVICES, 0)
    hidden = first(x).relu()
    loss = second(hidden).sparse_categorical_crossentropy(y.shard(DEVICES, 0)).backward()
    optimizer.step()
    return loss
for _ in range(3):
    step(Tensor.randn(256, 64), Tensor.randint(256, high=10)).item()
"""
SOFTMAX = """\
from weftgrad import Tensor
x = Tensor.rand(64, 64).realize()
(x @ x).softmax().sum().item()
"""
SCAN = """\
from weftgrad import Tensor, scan
w = Tensor.randn(32, 32, requires_grad=True).realize()
xs = Tensor.randn(20, 64, 32).realize()
def cell(h, x):
    mixed = h @ w + x
    h = mixed.tanh().softmax(1)
    return h, h.sum(1).sqrt()
last, sums = scan(cell, Tensor.zeros(64, 32), xs)
loss = (last.exp().mean() + sums.sum()).backward()
Tensor.realize(loss, w.grad)
"""
DIGITS = (Path(__file__).parents[2] / "examples/train_digits.py").read_text()
PROGRAMS = {
    "digits": (DIGITS.replace("STEPS = 600", "STEPS = 4"), {}),
    "sharded": (SHARDED, {}),
    "amd": (SOFTMAX, {"DEV": "AMD", "AMD_LIFT": "gfx1100"}),
    "scan": (SCAN, {}),
}


@pytest.fixture(scope="module")
def page_of(tmp_path_factory):
    pages = {}

    def page_of(name):
        if name not in pages:
            text, environment = PROGRAMS[name]
            pages[name] = Page(
                view_script(tmp_path_factory.mktemp(name), "a.py", text, **environment)
            )
        return pages[name]

    return page_of


@pytest.mark.parametrize("name", PROGRAMS)
def test_nodes_and_kernels_lead_to_each_other_and_edges_go_round_boxes(page_of, name):
    page = page_of(name)
    assert len(page.nodes()) > 10
    assert list(page.misleading_nodes()) == []
    assert list(page.sites_that_mark_nothing()) == []
    assert [pair for drawing in page.drawings() for pair in crossings(*drawing)] == []
    assert all(site["line"] is not None for site in page.sites)


def test_the_forward_pass_keeps_what_it_shares_with_the_gradient(page_of):
    page = page_of("digits")
    step = max(page.plans, key=lambda plan: len(plan["sites"]))
    lines = [page.line(page.sites[site]) for site in step["sites"]]
    classifier = lines.index("return self.classifier(x.flatten(1).dropout(0.25))")
    assert not any(line.startswith("gradient") for line in lines[:classifier])
    assert "gradient of x = self.conv1(images / 16).relu()" in lines[classifier:]
    first_relu = next(x for x in page.graphs[step["scope"]]["nodes"] if x["label"] == "relu")
    assert page.line(page.opened_by(first_relu)) == "x = self.conv1(images / 16).relu()"


def test_copies_have_their_source_and_line_and_twins_their_device(page_of):
    page = page_of("sharded")
    copies = {(x["source"], x["device"], page.line(x)) for x in page.sites if not x["isKernel"]}
    assert ("CPU", "CPU:1", "x = x.shard(DEVICES, 0)") in copies
    assert ("CPU:1", "CPU", "gradient of hidden = first(x).relu()") in copies
    (relu,) = page.nodes("relu")
    assert [page.sites[site]["device"] for site in relu["sites"]] == ["CPU", "CPU:1"]


def test_a_loop_opens_its_body_whose_nodes_have_their_own_lines(page_of):
    page = page_of("scan")
    forward, backward = (page.graphs[loop["bodies"][0]] for loop in page.nodes("for_loop"))
    lines = {node["label"]: page.line(node) for node in forward["nodes"] if node["sites"]}
    assert lines["contract"] == "mixed = h @ w + x"
    assert lines["tanh"] == "h = mixed.tanh().softmax(1)"
    assert {end for edge in forward["edges"] for end in edge["ends"]} == {
        *range(len(forward["nodes"]))
    }
    products = [node for node in backward["nodes"] if node["label"] == "contract"]
    assert {page.line(node) for node in products} == {"gradient of mixed = h @ w + x"}
    assert {page.opened_by(node)["runs"] for node in products} == {20}


def test_a_branch_has_two_exits_that_lead_where_its_text_says(page_of):
    page, kinds = page_of("amd"), set()
    for flow in (program["flow"] for program in page.programs):
        boxes, exits = flow["boxes"], {}
        for edge in flow["edges"]:
            exits.setdefault(edge["ends"][0], []).append(edge["ends"][1])
            for end, (x, y) in zip(edge["ends"], points_on(edge["route"])[[0, -1]], strict=True):
                left, top, width, height = boxes[end]["box"]
                assert -3 <= x - left <= width + 3 and -3 <= y - top <= height + 3
        for number, box in enumerate(boxes):
            if branch := re.fullmatch(r"s_cbranch_\w+ (0x\w+)", box["lines"][-1]):
                tags = {boxes[tag]["kind"]: exits[tag] for tag in exits[number]}
                assert tags["not-taken"] == [number + 1]
                assert [boxes[to]["lines"][0] for to in tags["taken"]] == [f"{branch[1]}:"]
                kinds |= {boxes[tag]["lines"][0] for tag in exits[number]}
    assert kinds == {"taken", "not taken", "taken, back"}


@needs_webgpu
def test_graphviz_does_not_crash_a_vulkan_device(tmp_path):
    page = Page(view_script(tmp_path, "a.py", SOFTMAX, DEV="WEBGPU"))
    assert {site["device"] for site in page.sites} == {"WEBGPU"}


def viewed(tmp_path, work):
    with recorded() as recording:
        work()
    page = Page.of(recording, tmp_path)
    assert list(page.misleading_nodes()) == list(page.sites_that_mark_nothing()) == []
    return page


def test_each_half_of_a_split_reduction_has_its_own_nodes(tmp_path):
    x = Tensor(normal(1 << 20))
    page = viewed(tmp_path, lambda: ((x.exp() + 1).sum().sqrt() + 2).realize())
    sites = [(node["label"], node["sites"]) for node in page.nodes()[1:]]
    assert sites == [
        ("exp", [0]),
        ("add", [0]),
        ("reduce add", [0, 1]),
        ("sqrt", [1]),
        ("add", [1]),
    ]


def test_a_kernel_that_packs_an_operand_has_what_it_computes_on_the_way(tmp_path):
    x = Tensor(normal(512, 512))
    page = viewed(tmp_path, lambda: (x.abs() @ (-x).T).relu().realize())
    (product,), packs = page.nodes("contract"), {*range(len(page.sites) - 1)}
    assert product["sites"] == [len(packs)] and {*product["helpers"]} == packs
    assert packs & {page.nodes(label)[0]["sites"][0] for label in ("abs", "neg")}
    assert page.opened_by(page.nodes("relu")[0]) is page.opened_by(product)


def test_prepacking_and_the_copy_before_a_write_mark_what_they_are_for(tmp_path):
    w, x = Tensor(normal(256, 256)).realize(), Tensor(normal(512, 256)).realize()

    def work():
        TinyJit(lambda x: x @ w.T)(x)
        (y := x.clone())[3] = 1
        y.realize()

    page = viewed(tmp_path, work)
    assert page.sites[page.nodes("contract")[0]["helpers"][0]]["name"].startswith("pack")
    assert page.nodes("update")[0]["helpers"]


def test_equal_bodies_keep_their_own_lines(tmp_path):
    x = Tensor(normal(8))

    def first(h, _):
        return h.exp(), None

    def second(h, _):
        return (h).exp(), None

    def work():
        y = scan(second, scan(first, x, length=3)[0], length=3)[0]
        cond(y.sum() > 0, lambda: y.sin(), lambda: y.abs()).realize()

    page = viewed(tmp_path, work)
    lines = [page.line(page.opened_by(node)) for node in page.nodes("exp")]
    assert lines == ["return h.exp(), None", "return (h).exp(), None"]
    names = [page.scopes[page.opened_by(page.nodes(x)[0])["scope"]]["name"] for x in ("sin", "abs")]
    assert names == ["branch if true", "branch if false"]


@pytest.mark.parametrize("flag", [False, True])
def test_the_result_of_a_branch_opens_the_side_that_ran(tmp_path, flag):
    x, taken = Tensor(normal(8)), Tensor(flag).contiguous().realize()
    page = viewed(tmp_path, lambda: cond(taken, x.sin, x.abs).realize())
    assert page.opened_by(page.nodes("result 0")[0])["runs"] == 1


@pytest.mark.parametrize(
    "wrap", [checkpoint, vmap, lambda f: lambda x: scan(lambda h, _: (f(h), None), x, length=4)[0]]
)
def test_a_gradient_that_is_computed_elsewhere_has_its_own_line(tmp_path, wrap):
    w, x = Tensor(normal(64, 64)), Tensor(normal(4, 64))

    def layer(h):
        h = h @ w
        return h.tanh()

    page = viewed(tmp_path, lambda: wrap(layer)(x).sum().gradient(w)[0].realize())
    lines = [page.line(node) for node in page.nodes("contract")]
    assert "gradient of h = h @ w" in lines and all(x.endswith("h = h @ w") for x in lines)


def test_a_custom_gradient_has_its_own_line(tmp_path):
    @custom_gradient
    def double(x):
        def backward(gradient):
            return gradient * x.sin()

        return x * 2, backward

    x = Tensor(normal(8))
    page = viewed(tmp_path, lambda: double(x).sum().gradient(x)[0].realize())
    assert page.line(page.nodes("sin")[0]) == "gradient of return gradient * x.sin()"


def test_an_inlined_reader_has_the_reason_of_the_node_that_it_is_in(tmp_path):
    w, x = Tensor(normal(64, 64)), Tensor(normal(64, 64))
    a = (x @ w).relu()
    b = a @ w + 1
    page = viewed(tmp_path, lambda: ((b @ w) * (1 - a)).realize())
    assert [x["boundary"] for x in page.nodes("sub")[0]["operands"] if "node" in x] == [
        "The reader is inlined in the mul. That is not fused, as it has joined another kernel."
    ]


def test_a_large_graph_is_drawn_in_bands_with_connectors_for_long_edges():
    count, generator = 2 * layout.LARGEST_BAND + 50, np.random.default_rng(0)
    back = generator.geometric(0.2, (count, 2))
    edges = sorted({(max(to - int(n), 0), to) for to in range(1, count) for n in back[to]})
    with layout.Graphviz() as graphviz:
        drawing, connectors = layout.draw_dataflow(graphviz, count, (100, 30), edges, (50, 10))
    boxes = [(*corner, 100, 30) for corner in drawing.corners]
    starts = [(*connectors[x], 50, 10) if x in connectors else boxes[x[0]] for x in edges]
    assert 0 < len(connectors) < len(edges) / 2
    assert list(crossings(boxes + starts, drawing.routes)) == []
    for (left, top, width, height), ((x, y), *_) in zip(starts, drawing.routes, strict=True):
        assert -3 <= x - left <= width + 3 and -3 <= y - top <= height + 3


def test_the_check_sees_an_edge_that_goes_through_a_box():
    route = [(50, 0), (50, 30), (50, 60), (50, 90)]
    assert list(crossings([(0, 40, 45, 10), (0, 40, 60, 10)], [route])) == [(0, 1)]
