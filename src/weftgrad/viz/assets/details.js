// The panel on the right: a node, and the kernel that computes it.

function pythonLine(number) {
  const line = data.lines[number];
  if (!line) return [];
  const rows = line.context.map((text, i) => {
    const row = `${String(line.first + i).padStart(4)}  ${text}\n`;
    return line.first + i === line.number ? html("mark", {}, row) : row;
  });
  return [html("p", { title: line.file }, line.label), rows.length > 0 && html("pre", {}, rows)];
}

function rulesFired(rules) {
  const fired = Object.entries(rules).map(([name, count]) => `${name} × ${count}`);
  return html("p", { class: "rules faint" }, fired.length ? `Rules: ${fired.join(", ")}` : "");
}

function nodeDetails(nodes, number, onNode) {
  const node = nodes[number];
  const operands = node.operands.map((operand) => {
    if (!("node" in operand)) return html("li", {}, operand.constant);
    const source = nodes[operand.node];
    return html("li", {},
      html("button", { class: "link", onclick: () => onNode(operand.node) }, source.label),
      ` ${source.type}`,
      operand.views.length > 0 && `, through ${operand.views.join(", ")}`,
      operand.boundary && html("div", { class: "reason" }, `The reader is not fused, as ${operand.boundary}.`));
  });
  return html("section", { id: "node" },
    html("h2", {}, `${node.label} ${node.type}`),
    html("p", {}, node.stored ? `In memory, because ${node.stored}.` : "It never reaches memory."),
    html("p", { class: "faint" }, data.lines[node.line]?.label),
    html("ul", {}, operands));
}

function figures(site) {
  if (!site.runs) return `${site.device}, never run`;
  const rate = (amount) => (amount / Math.max(site.seconds, 1e-9) / 1e9).toFixed(1);
  const times = `${site.runs} × ${seconds(site.seconds / site.runs)}`;
  return `${site.device}, ${times}, ${rate(site.ops)} GFLOP/s, ${rate(site.bytes)} GB/s`;
}

// A tab for each pass, over a kernel or over a plan's graph.
function stages(program) {
  const shown = html("div", { id: "stage" }), actions = {};
  const show = (...parts) => shown.replaceChildren(...parts);
  for (const { name, rules, text } of program.passes) {
    const body = text === null ? html("p", {}, "This pass changed nothing.") : html("pre", {}, text);
    actions[name] = () => show(rulesFired(rules), body);
  }
  if (program.source) actions.source = () => show(html("pre", {}, program.source));
  if (program.blocks) {
    actions["machine code"] = () => {
      show(blockGraph(program.blocks));
      shown.firstChild.centre(program.blocks[0].at, 0.03);
    };
  }
  return [html("h3", {}, "Stages"), tabs(actions, Object.keys(actions)[0]), shown];
}

async function kernelDetails(number) {
  const site = data.sites[number];
  const program = site.program === null ? null : await unpack(data.programs[site.program]);
  return html("section", { id: "kernel" },
    html("h2", {}, site.name),
    html("p", {}, figures(site)),
    pythonLine(site.line),
    program && stages(program));
}

function planDetails(graph, passes) {
  return html("section", {},
    html("h2", {}, `${graph.nodes.length} operations`),
    html("p", {}, "A colour is a kernel. A box with a dark edge is written to memory, and a " +
      "dashed line is a value that passes between kernels. Click a box to see why."),
    rulesFired(graph.rules),
    stages({ passes }));
}
