// What is chosen, and how the list, the view and the details follow it.

const state = { plan: null, graph: null, site: null, node: null, view: "Graph" };
const HINTS = {
  Graph: "Drag to move, and scroll to zoom.",
  Timeline: "Drag to move, scroll to zoom, and click a kernel.",
  Memory: "What tensors hold, and while a plan runs, its temporaries too.",
  Roofline: "Estimated work over measured time. The roof is the best of this run, not the device's limit.",
};
const planSeconds = (plan) => plan.sites.reduce((sum, site) => sum + data.sites[site].seconds, 0);

function showList() {
  const wanted = byId("filter").value.toLowerCase();
  const items = (data.plans[state.plan]?.sites ?? []).flatMap((number) => {
    const site = data.sites[number], line = data.lines[site.line]?.label ?? "";
    if (!`${site.name} ${line}`.toLowerCase().includes(wanted)) return [];
    return html("li", {}, html("button", { value: number, title: line, onclick: () => chooseSite(number) },
      html("span", { class: "swatch", style: `background: ${colour(number, 70)}` }),
      html("span", { class: "name" }, site.name),
      html("span", { class: "faint" }, site.runs ? seconds(site.seconds / site.runs) : "")));
  });
  byId("sites").replaceChildren();
  filled(byId("sites"), {}, items);
}

async function showView(name) {
  const view = byId("view"), history = name === "Graph" ? null : await unpack(data.history);
  const makers = {
    Graph: () => tensorGraph(state.graph, (node) => choose(state.graph.nodes[node].site, node)),
    Timeline: () => timeline(view, history, chooseSite),
    Memory: () => memoryChart(view, history),
    Roofline: () => roofline(view, chooseSite),
  };
  state.view = name;
  byId("hint").textContent = HINTS[name];
  view.replaceChildren(state.graph ? makers[name]() : html("p", {}, "The script computed nothing."));
  view.firstChild.mark?.(state.site, state.node);
  if (name === "Graph" && state.graph) centreOnChoice();
}

function centreOnChoice() {
  const { nodes } = state.graph;
  const chosen = nodes[state.node] ?? (state.site !== null && nodes.find((n) => n.site === state.site));
  const top = nodes.reduce((a, b) => (b.at[1] < a.at[1] ? b : a));
  byId("view").firstChild.centre?.(chosen ? chosen.at : [0, top.at[1]], chosen ? 0.4 : 0.03);
}

async function choose(site, node) {
  Object.assign(state, { site, node });
  const follow = (other) => choose(state.graph.nodes[other].site, other).then(centreOnChoice);
  const parts = [
    node !== null && nodeDetails(state.graph.nodes, node, follow),
    site !== null && await kernelDetails(site),
  ];
  if (state.site !== site || state.node !== node) return;  // Another click has come since.
  byId("details").replaceChildren(...parts.filter(Boolean));
  byId("view").firstChild.mark?.(site, node);
  for (const button of byId("sites").querySelectorAll("button")) {
    if (button.classList.toggle("chosen", button.value === String(site))) {
      button.scrollIntoView({ block: "nearest" });
    }
  }
}

async function chooseSite(site) {
  const plan = data.plans.findIndex((plan) => plan.sites.includes(site));
  if (plan >= 0 && plan !== state.plan) await choosePlan(plan);
  await choose(site, null);
  centreOnChoice();
}

async function choosePlan(plan) {
  const [graph, passes] = await Promise.all([data.plans[plan].graph, data.plans[plan].passes].map((x) => unpack(x)));
  Object.assign(state, { plan, site: null, node: null, graph });
  byId("plans").value = plan;
  byId("details").replaceChildren(planDetails(graph, passes));
  showList();
  if (state.view === "Graph") await showView("Graph");
}

async function main() {
  byId("title").textContent = data.title;
  document.title = `${data.title} · weftgrad`;
  const views = tabs(Object.fromEntries(Object.keys(HINTS).map((name) => [name, () => showView(name)])));
  views.firstChild.classList.add("chosen");
  byId("views").replaceWith(filled(views, { id: "views" }, []));
  data.plans.forEach((plan, number) => byId("plans").append(html("option", { value: number },
    `Plan ${number + 1}: ${plan.sites.length} steps, ${seconds(planSeconds(plan))}`)));
  byId("plans").addEventListener("change", (event) => choosePlan(Number(event.target.value)));
  byId("filter").addEventListener("input", showList);
  addEventListener("resize", () => state.view !== "Graph" && showView(state.view));

  const times = data.plans.map(planSeconds);
  if (times.length) await choosePlan(times.indexOf(times.reduce((a, b) => Math.max(a, b))));
  else await showView("Graph");
  document.body.dataset.ready = Math.round(performance.now());
}

main();
