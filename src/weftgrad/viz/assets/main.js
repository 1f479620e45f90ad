// What is chosen, and how the list, the view and the details follow it.
//
// A view is an element. If it has `draw`, that is called whenever the choice or its size changes,
// and `reveal` is to bring the choice into sight.

const VIEWS = {
  Summary: [summaryView, "Click a kernel or a plan for its details."],
  Graph: [graphView, "Drag to move, and scroll to zoom."],
  Timeline: [timelineView, "Drag to move, scroll to zoom, and click a kernel."],
  Memory: [memoryView, "What tensors hold, and while a plan runs, its temporaries too."],
  Roofline: [rooflineView, "A larger dot took more time. The roof is this run's best, not the device's limit."],
};
const state = { view: null, scope: null, graph: null, site: null, node: null };
const viewTabs = tabs(Object.fromEntries(Object.keys(VIEWS).map((name) => [name, () => showView(name)])));
const openView = (name) => viewTabs.choose(name);
const currentView = () => byId("view").firstChild;

async function showView(name) {
  const [make, hint] = VIEWS[name];
  state.view = name;
  const view = data.plans.length ? await make() : html("p", {}, "The script computed nothing.");
  if (state.view !== name) return;  // Another click has come since.
  byId("hint").textContent = hint;
  byId("tooltip").hidden = true;
  byId("view").replaceChildren(view);
  const isToExplain = name === "Graph" && state.graph && !byId("details").firstChild;
  if (isToExplain) document.body.classList.add("detailed");
  drawView(true);
  if (isToExplain) await choose(state.site, state.node);
}

const lastChoices = {};  // What was chosen when each view was last drawn.

function drawView(isToReveal) {
  const view = currentView(), choice = [state.scope, state.site, state.node].join();
  view?.draw?.();
  if (isToReveal && lastChoices[state.view] !== choice) view?.reveal?.();
  lastChoices[state.view] = choice;
}

function showDetails(parts) {
  const close = html("button", { id: "close", title: "Close", onclick: () => showDetails(null) }, "×");
  refill(byId("details"), parts && [close, parts]).scrollTop = 0;
  document.body.classList.toggle("detailed", Boolean(parts));
}

// In the graph that is shown. With neither a site nor a node, that graph itself is chosen.
async function choose(site, node) {
  const { scope } = Object.assign(state, { site, node });
  const parts = [node !== null && nodeDetails(node), site !== null && await kernelDetails(site),
    site === null && node === null && await scopeDetails(scope)];
  if (state.site !== site || state.node !== node || state.scope !== scope) return;
  showDetails(parts);
  markInList();
  drawView(false);
}

const chooseNode = (node) => choose(state.graph.nodes[node].sites[0] ?? null, node);

async function enter(scope) {
  if (scope === null || scope === state.scope) return;
  const graph = await unpack(data.scopes[scope].graph);
  Object.assign(state, { scope, graph, site: null, node: null });
  if (byId("plans").value !== "all") {
    byId("plans").value = data.scopes[scope].plan;
    showList();
  }
  if (state.view === "Graph") await showView("Graph");
}

async function chooseSite(site, isToReveal = true) {
  await enter(data.sites[site].scope);
  await choose(site, null);
  if (isToReveal) currentView().reveal?.();
}

async function goToNode(scope, node) {
  await enter(scope);
  await openView("Graph");
  await chooseNode(node);
  currentView().reveal();
}

async function chooseScope(scope) {
  await enter(scope);
  await choose(null, null);
}

async function choosePlan(plan, isToReveal = true) {
  byId("plans").value = plan;
  showList();
  await chooseScope(data.plans[plan].scope);
  if (isToReveal) currentView().reveal?.();
}

async function main() {
  byId("title").textContent = data.title;
  document.title = `${data.title} · weftgrad`;
  byId("views").replaceWith(filled(viewTabs, { id: "views" }, []));
  startList();
  startSplitter();
  new ResizeObserver(() => currentView()?.draw?.()).observe(byId("view"));
  const times = data.plans.map(planSeconds);
  await enter(data.plans[times.indexOf(most(times, Number))]?.scope ?? null);
  await openView("Summary");
  document.body.dataset.ready = Math.round(performance.now());
}

main();
