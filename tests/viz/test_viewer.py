"""The page that `weftgrad viz` writes, in a real browser of 1280 x 800."""

import itertools
import os
import re
import subprocess
import sys

import pytest
from browser import chromium, needs_chromium, open_page
from cuda_support import fake_driver
from support import normal
from viewing import Page, needs_graphviz, recorded, view_script

from weftgrad import Tensor

pytestmark = [needs_chromium, needs_graphviz]

HOSTILE = "</script><img src=x onerror='document.title=1'> $data <!--"
SCRIPT = f"""\
from weftgrad import Tensor, TinyJit, scan
w = Tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
x = Tensor([[1.0, -2.0]] * 4)
hidden = ((x @ w) * 1).exp()  # {HOSTILE}
loss = (hidden @ w).sum()
loss.backward()
Tensor.realize(loss, w.grad)
(x.repeat(1, 32).contiguous().to("AMD").sum(1) + 1).to("CPU:1").realize()
((x + 3) - (x + 3).max(0)).cumsum(1).realize()
scan(lambda h, _: (h.sin(), None), x, length=3)[0].realize()
@TinyJit
def square(y):
    return y @ y
for size in 600, 600, 600, 600, 400:
    square(Tensor.ones(size, size).contiguous())
x.repeat(4, 1).shard([f"CPU:{{i}}" for i in range(16)], 0).abs().realize()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return view_script(tmp_path_factory.mktemp("viz"), "<b>&.py", SCRIPT, AMD_LIFT="gfx1100")


@pytest.fixture
def page(browser, path):
    open_page(browser, path)
    yield browser
    assert browser.get_log("browser") == []


def find(page, selector, text=""):
    """The first element that has the text, once there is one."""
    kind, _, name = selector.partition("#") if "#" in selector else selector.partition(".")
    test = f"@id='{name}'" if "#" in selector else f"contains(@class, '{name}')"
    return page.find_element("xpath", f"//*[{test}]{kind}[contains(., '{text}')]")


def press(page, name):
    page.find_element("name", name).click()


def open_graph(page, number):
    press(page, "Graph")
    find(page, "/option#plans", f"Plan {number}:").click()
    find(page, "#where", f"Plan {number}")
    find(page, "#scope", f"Plan {number}:")
    find(page, "/button.toolbar", "Fit all").click()


def mouse(page):
    from selenium.webdriver import ActionChains

    return ActionChains(page, duration=0)


def drag(page, element, dx, dy=0):
    mouse(page).click_and_hold(element).move_by_offset(dx // 2, dy // 2).move_by_offset(
        dx // 2, dy // 2
    ).release().perform()


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)"
    return page.execute_script(script, selector)


def track(page, label):
    return page.find_element("xpath", f"//*[@id='tracks']/*[div = '{label}']/canvas")


def zoom_of(page):
    return page.execute_script("return [timelineWindow.start, timelineWindow.span]")


def test_it_opens_on_a_summary_of_where_the_time_went(page, path):
    sites = Page(path).sites
    slowest = max(sites, key=lambda site: site["seconds"])
    assert re.search(r"kernels and copies.*compiling.*Python", find(page, "#clock").text, re.S)
    assert slowest["name"] in " ".join(texts(page, "#hottest tbody tr"))
    assert "float32[400, 400], and was float32[600, 600]" in find(page, "#repeats", ":15").text
    misses = find(page, "#misses", "square: argument 1 has another shape")
    assert "square: it is the first call" in misses.text
    assert "3 of 5" in find(page, "/h2.report", "not replayed").text
    assert misses.rect["y"] + misses.rect["height"] < 800
    find(page, "//button#hottest", slowest["name"]).click()
    find(page, "/h2#kernel", slowest["name"])


def test_the_list_has_shares_and_sorts_by_each_column(page, path):
    sites = Page(path).sites

    def shown(field):
        script = "return [...byId('sites').querySelectorAll('button')].map((x) => +x.value)"
        return [sites[number][field] for number in page.execute_script(script)]

    times = sorted(site["seconds"] for site in sites)
    assert shown("seconds") == times[::-1]
    assert texts(page, "#sites .share")[0] == f"{times[-1] / sum(times):.1%}"
    press(page, "Share")
    assert shown("seconds") == times
    press(page, "#")
    assert shown("name") == [site["name"] for site in sites]
    press(page, "Device")
    assert list(dict.fromkeys(shown("device"))) == [
        "AMD",
        "CPU",
        *(f"CPU:{i}" for i in range(1, 16)),
    ]
    press(page, "Kernel")
    assert (kinds := [name[0] for name in shown("name")]) == sorted(kinds)
    press(page, "Per run")
    means = [seconds / runs for seconds, runs in zip(shown("seconds"), shown("runs"), strict=True)]
    assert means == sorted(means, reverse=True)
    page.find_element("id", "filter").send_keys("CPU:15")
    assert {x.partition(" · ")[0] for x in texts(page, "#sites .where")} == {
        "CPU:15",
        "CPU → CPU:15",
    }


def test_from_a_node_to_its_line_its_passes_and_its_source(page):
    open_graph(page, 1)
    find(page, ".node", "exp").click()
    assert "float32[4, 2]" in find(page, "#node", "exp").text
    assert find(page, "//mark#kernel").text.endswith(HOSTILE)
    assert find(page, "#stage", "def contract_4_2_2").text.count("exp(") > 0
    press(page, "expand_math")
    assert "exp(" not in find(page, "#stage", "expand_function").text
    press(page, "source")
    assert "@llvm.fmuladd" in find(page, "#stage", "define hidden void @kernel").text


def test_a_boundary_has_its_reason(page):
    open_graph(page, 1)
    find(page, ".node", "exp").click()
    find(page, "#node", "In memory, because it is a result, or a tensor")
    find(page, "//button#node", "contract")
    page.find_elements("xpath", "//*[contains(@class, 'node')][contains(., 'contract')]")[1].click()
    find(page, "#node", "not fused, as it needs loops of its own")


@pytest.mark.slow
def test_a_node_that_several_kernels_compute_leads_to_the_first_and_lists_the_others(page):
    open_graph(page, 3)
    find(page, ".node", "add").click()
    assert find(page, "/h2#kernel").text.startswith("column")
    assert "," in find(page, "/p#node", "Computed by").text


@pytest.mark.slow
def test_a_loop_opens_its_body(page):
    open_graph(page, 4)
    find(page, ".node", "for_loop").click()
    find(page, "//button#node", "body of for_loop").click()
    find(page, ".node", "sin").click()
    find(page, "#kernel", "On CPU: 3 ")
    find(page, "/button#where", "Plan 4").click()
    find(page, ".node", "for_loop")


def test_the_rules_of_the_graph_and_the_lines_of_gradients(page):
    open_graph(page, 1)
    find(page, "#details", "drop_identity_operand")
    page.find_element("id", "filter").send_keys("py:5 (gradient)")
    find(page, "//button#sites", "contract").click()
    assert find(page, "//mark#kernel", "loss = ").text.endswith("loss = (hidden @ w).sum()")
    find(page, ".same", "contract")


def test_a_plan_shows_its_graph_after_each_pass(page):
    open_graph(page, 1)
    assert "mul(%" in find(page, "#stage", "= input(0)").text
    press(page, "canonicalize")
    find(page, "#stage", "drop_identity_operand")
    press(page, "lower_convolutions")
    find(page, "#stage", "This pass changed nothing.")
    press(page, "fuse_kernels")
    find(page, "#stage", "fold(add")


def test_machine_code_for_amd_is_a_graph_of_blocks(page):
    open_graph(page, 2)
    find(page, ".node", "reduce").click()
    find(page, "#kernel", "AMD")
    press(page, "control flow")
    find(page, ".tag", "not taken")
    find(page, ".block", "s_endpgm").click()
    find(page, "/pre#stage", "s_endpgm")


@pytest.mark.slow
def test_dragging_the_graph_moves_it_and_chooses_nothing(page):
    open_graph(page, 1)
    node = find(page, ".node", "exp")
    left = node.rect["x"]
    drag(page, node, 40)
    assert node.rect["x"] == pytest.approx(left + 40, abs=1)
    assert texts(page, "#node") == []


@pytest.mark.slow
def test_the_timeline_opens_on_a_run_and_a_drag_chooses_nothing(page):
    press(page, "Timeline")
    find(page, ".legend", "copy")
    find(page, "//button#sites", "contract_600").click()
    find(page, "#close").click()
    mouse(page).move_to_element(row := track(page, "CPU compute")).perform()
    find(page, "#tooltip", "contract_600")
    start, span = zoom_of(page)
    drag(page, row, 60)
    moved = zoom_of(page)
    assert moved == pytest.approx([start - 60 / row.rect["width"] * span, span], abs=span / 100)
    assert texts(page, "#kernel") == []
    press(page, "Summary")
    find(page, "#clock")
    press(page, "Timeline")
    track(page, "CPU compute").click()
    find(page, "#kernel", "contract_600")
    assert zoom_of(page) == moved
    find(page, "/option#plans", "Plan 1:").click()
    find(page, "#scope", "Plan 1:")
    assert sum(zoom_of(page)) < moved[0]


@pytest.mark.slow
def test_the_timeline_scrolls_to_its_last_device(page):
    press(page, "Timeline")
    page.execute_script("byId('view').style.height = '500px'")
    last = track(page, "CPU:15 compute")
    assert last.rect["y"] > 540
    drag(page, track(page, "CPU:8 compute"), 0, -300)
    assert last.rect["y"] + last.rect["height"] < 545


@pytest.mark.slow
def test_the_details_wrap_start_at_their_top_and_can_be_widened(page):
    find(page, "//button#sites", "contract_600").click()
    find(page, "#kernel", "contract_600")
    press(page, "source")
    details = find(page, "#details", "define hidden void")
    too_wide = (
        "return [...document.querySelectorAll('pre')].some((x) => x.scrollWidth > x.clientWidth)"
    )
    assert not page.execute_script(too_wide)
    page.execute_script("byId('details').scrollTop = 900")
    find(page, "//button#sites", "contract_4_2_2").click()
    find(page, "/h2#kernel", "contract_4_2_2")
    assert details.get_property("scrollTop") == 0 and "define hidden void" in details.text
    width = details.rect["width"]
    drag(page, find(page, "#splitter"), -200)
    assert details.rect["width"] == pytest.approx(width + 200, abs=2)


def test_memory_says_when_its_peak_was_and_what_held_it(page):
    press(page, "Memory")
    assert re.search(r"at most [\d.]+.MB, first at [\d.]+", find(page, "/h2#peaks", "CPU:").text)
    find(page, "#peaks", "return y @ y")


def test_the_roofline_has_no_labels_on_each_other_and_no_rates_of_zero(page):
    press(page, "Roofline")
    page.find_elements("css selector", ".point")[-1].click()
    assert re.search(r"[1-9][\d.]*.[kMG]?FLOP/s", find(page, "#kernel", "FLOP/s").text)
    boxes = [x.rect for x in page.find_elements("css selector", "#view text, #view .legend > *")]
    for a, b in itertools.combinations(boxes, 2):
        sides = ("x", "width"), ("y", "height")
        assert max(max(a[x] - b[x] - b[n], b[x] - a[x] - a[n]) for x, n in sides) > -1


@pytest.mark.slow
def test_a_copy_queue_is_a_row_of_its_own(browser, tmp_path):
    from fake_cuda import Card

    with fake_driver(Card(), Card()), recorded() as recording:
        x = Tensor(normal(8, 8)).shard(("CUDA", "CUDA:1"), 0).realize()
        x.exp().sum(0).numpy()
    data = Page.of(recording, tmp_path)
    rows = {(x["device"], x["queue"]): x["events"] for x in data.timeline["tracks"]}
    assert set(rows) == {(x, queue) for x in ("CUDA", "CUDA:1") for queue in ("compute", "copy")}
    for (_, queue), events in rows.items():
        assert {data.sites[site]["isKernel"] for site, _, _ in events} == {queue == "compute"}
    assert list(data.sites_that_mark_nothing()) == []

    open_page(browser, data.path)
    press(browser, "Timeline")
    row = track(browser, "CUDA copy")
    _, start, end = next(x for x in rows["CUDA", "copy"] if data.sites[x[0]]["source"] == "CUDA:1")
    browser.execute_script("timelineWindow.show(...arguments)", start - 1e-6, end + 1e-6)
    mouse(browser).move_to_element(row).perform()
    find(browser, "#tooltip", "CUDA:1 → CUDA")
    row.click()
    assert "x.exp().sum(0)" in find(browser, "#kernel", "A copy, CUDA:1 → CUDA").text
    assert browser.get_log("browser") == []


def test_names_and_source_stay_text(page, path):
    find(page, "//button#sites", "contract_4_2_2").click()
    find(page, "#kernel")
    assert page.title == "<b>&.py · weftgrad"
    assert "<b>&.py:" in find(page, "#hottest").text and texts(page, "img") == []
    assert path.read_text("utf-8").count("</script>") == 2


def test_the_setting_writes_a_page_when_the_program_ends(browser, tmp_path):
    (tmp_path / "a.py").write_text("from weftgrad import Tensor\nTensor([1, 2]).sum().item()\n")
    environment = os.environ | {"VIZ": "1"}
    subprocess.run([sys.executable, "a.py"], cwd=tmp_path, env=environment, check=True, timeout=120)
    open_page(browser, tmp_path / "weftgrad-viz.html")
    press(browser, "Graph")
    find(browser, ".node", "reduce add")


def test_a_script_that_computes_nothing(browser, tmp_path):
    open_page(browser, view_script(tmp_path, "idle.py", ""))
    for view in ("Timeline", "Memory", "Roofline", "Graph", "Summary"):
        press(browser, view)
        find(browser, "#view", "computed nothing")
    assert browser.get_log("browser") == []
