// The panel on the right: a node and the kernel that computes it, or a whole graph.

// A chain of calls has no spaces to wrap at.
const breakable = (text) => text.split(/(?=\.[a-z])/i).map((part) => [html("wbr"), part]);

function pythonLine(number) {
  const line = data.lines[number];
  if (!line) return [];
  const indent = -most(line.context.filter(Boolean), (text) => -text.search(/\S/));
  const rows = line.context.map((text, i) => html(line.first + i === line.number ? "mark" : "div", {},
    `${String(line.first + i).padStart(3)} `, breakable(text.slice(indent))));
  return [html("p", { title: line.file }, line.label), rows.length > 0 && html("pre", {}, rows)];
}

// A long line wraps, and goes on to the right of its own indent.
function code(text) {
  const lines = text.split("\n");
  if (lines.length > 5000) return html("pre", {}, text);
  return html("pre", {}, lines.map((line) =>
    html("div", { style: `--indent: ${Math.min(line.search(/\S|$/), 24) + 2}ch` }, `${line}\n`)));
}

function rulesFired(rules) {
  const fired = Object.entries(rules).map(([name, times]) => `${name} × ${times}`);
  return html("p", { class: "rules faint" }, fired.length ? `Rules: ${fired.join(", ")}` : "");
}

const nodeLink = (scope, nodes, number) => link(nodes[number].label, () => goToNode(scope, number));

function nodeDetails(number) {
  const { nodes, edges } = state.graph, node = nodes[number], toNode = (other) => nodeLink(state.scope, nodes, other);
  const operands = node.operands.map((operand) => html("li", {}, operand.constant ?? [
    toNode(operand.node), ` ${nodes[operand.node].type}`,
    operand.views.length > 0 && `, through ${operand.views.join(", ")}`,
    operand.boundary && html("div", { class: "reason" }, operand.boundary)]));
  const isOnOne = new Set([...node.sites, ...node.helpers].map((site) => devicesOf(data.sites[site]))).size === 1;
  const toSite = (site) => [link(data.sites[site].name, () => choose(site, number)),
    !isOnOne && faint(` ${devicesOf(data.sites[site])}`)];
  const row = (title, parts) => parts.length > 0 && html("p", {}, `${title} `, commas(parts.slice(0, 12)),
    parts.length > 12 && ` and ${parts.length - 12} more`);
  return html("section", { id: "node" },
    html("h2", {}, `${node.label} ${node.type}`),
    html("p", {}, node.stored ? `In memory, because ${node.stored}. ` : !node.bodies.length && "It never reaches memory. ",
      faint(lineLabel(node.line))),
    html("ul", {}, operands),
    row("Read by", edges.filter(({ ends }) => ends[0] === number).map(({ ends }) => toNode(ends[1]))),
    row("Open the", node.bodies.map((body) => link(data.scopes[body].name, () => chooseScope(body)))),
    row("Computed by", node.sites.map(toSite)),
    row("Prepared or copied by", node.helpers.map(toSite)));
}

function figures(site) {
  if (!site.runs) return "never run";
  const rate = (amount) => amount / Math.max(site.seconds, 1e-9);
  const fastest = site.runs > 1 ? ` (at best ${seconds(site.fastest)})` : "";
  return [`${site.runs} × ${seconds(meanOf(site))}${fastest}`, `${percent(shareOf(site.seconds))} of the kernels' time`,
    site.isKernel && flops(rate(site.ops)), bandwidth(rate(site.bytes))].filter(Boolean).join(", ");
}

let lastStage = null;  // The next kernel opens at the same one.

// A tab for each pass, over a kernel or over a graph.
function stages({ passes, source, flow }) {
  const shown = html("div", { id: "stage" }), contents = {};
  for (const { name, rules, text } of passes) {
    contents[name] = () => [rulesFired(rules), text === null ? html("p", {}, "This pass changed nothing.") : code(text)];
  }
  if (source) contents.source = () => code(source);
  if (flow) {
    const blocks = flow.boxes.filter((box) => box.listing);
    contents["machine code"] = () => blocks.map(({ lines, listing }) => code([lines[0], ...listing].join("\n  ")));
    contents["control flow"] = () => controlFlow(flow, (block) => {
      row.choose("machine code");
      shown.children[block].scrollIntoView();
    });
  }
  const row = tabs(Object.fromEntries(Object.entries(contents).map(([name, make]) =>
    [name, () => refill(shown, make())])));
  row.addEventListener("click", ({ target }) => (lastStage = target.name ?? lastStage));
  if (row.firstChild) row.choose(lastStage in contents ? lastStage : row.firstChild.name);
  return [html("h3", {}, "Stages"), row, shown];
}

async function kernelDetails(number) {
  const site = data.sites[number];
  const program = site.program === null ? null : await unpack(data.programs[site.program]);
  const { nodes } = site.scope === null ? { nodes: [] } : await unpack(data.scopes[site.scope].graph);
  const row = (title, field) => {
    const own = [...nodes.keys()].filter((node) => nodes[node][field].includes(number));
    return own.length > 0 && html("p", {}, `${title} `, commas(own.map((node) => nodeLink(site.scope, nodes, node))));
  };
  return html("section", { id: "kernel" },
    html("h2", {}, site.name),
    html("p", {}, `${site.source ? "A copy, " : "On "}${devicesOf(site)}: ${figures(site)}`),
    row(site.isKernel ? "Computes" : "Part of", "sites"), row("Prepares or copies data for", "helpers"),
    pythonLine(site.line),
    program && stages(program));
}

async function scopeDetails(number) {
  const scope = data.scopes[number], plan = data.plans[scope.plan], { passes, rules } = await unpack(scope.passes);
  const { nodes } = await unpack(scope.graph);
  return html("section", { id: "scope" },
    html("h2", {}, `Plan ${scope.plan + 1}`, scope.name && `, ${scope.name}`, `: ${count(nodes.length, "node")}`),
    html("p", {}, `The plan compiled in ${seconds(compileSeconds(plan))}, `,
      `and its kernels took ${seconds(planSeconds(plan))}.`),
    plan.again && html("p", { class: "reason" }, "It repeats ", planLink(plan.again.of), `, as ${changeText(plan.again)}.`),
    html("p", { class: "faint" }, "A colour is a kernel, and grey a copy. A box with a dark edge is written to " +
      "memory, and a dashed line is a value that passes between kernels. Click a box to see why."),
    pythonLine(plan.line),
    rulesFired(rules),
    stages({ passes }));
}

function startSplitter() {
  const widen = (by) => {
    const width = Math.min(Math.max(byId("details").offsetWidth + by, 260), innerWidth - 460);
    document.body.style.setProperty("--details", `${width}px`);
  };
  onDrag(byId("splitter"), (dx) => widen(-dx));
  byId("splitter").addEventListener("keydown", ({ key }) => widen({ ArrowLeft: 40, ArrowRight: -40 }[key] ?? 0));
}
