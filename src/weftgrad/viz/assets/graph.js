// Draws graphs that have been laid out already: a plan's tensors, and a kernel's blocks.

const curve = ([first, ...rest]) => `M${first}C${rest.join(" ")}`;
const frame = ([x, y, width, height], more) => svg("rect", { x, y, width, height, rx: 5, ...more });

const arrowhead = (id) => svg("marker",
  { id, refX: 7.5, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse", orient: "auto" },
  svg("path", { d: "M0 0.5L8 4L0 7.5z" }));

// An SVG that can be dragged and zoomed.
function board(parts) {
  const layer = svg("g", {}, parts), root = svg("svg", {}, arrowhead("flow"), layer);
  let x = 0, y = 0, scale = 0.85;
  const update = () => layer.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  root.move = (dx, dy) => {
    x += dx, y += dy;
    update();
  };
  onDrag(root, root.move);
  onZoom(root, (factor, atX, atY) => {
    factor = Math.min(Math.max(scale * factor, 0.005), 3) / scale;
    x = atX + (x - atX) * factor, y = atY + (y - atY) * factor, scale *= factor;
    update();
  });
  root.centre = ([left, top, width, height]) => {
    scale = Math.max(scale, 0.6);
    x = root.clientWidth / 2 - (left + width / 2) * scale, y = root.clientHeight / 2 - (top + height / 2) * scale;
    update();
  };
  root.fitting = ([width, height]) =>
    Math.min((root.clientWidth - 24) / width, (root.clientHeight - 24) / height, 1);
  root.fit = (size) => {
    scale = root.fitting(size), x = (root.clientWidth - size[0] * scale) / 2, y = 12;
    update();
  };
  return root;
}

function nodeFill({ sites: [first] }) {
  const site = data.sites[first];
  return !site ? "#fff" : site.isKernel ? hue(site.colour, 84) : "#d5d9e1";
}

const marks = (node, site) => node.sites.includes(site) || node.helpers.includes(site);

function tensorGraph({ nodes, edges }) {
  const paths = edges.map(({ route, boundary }) => {
    const path = svg("path", { class: boundary ? "edge boundary" : "edge", d: curve(route) });
    return boundary ? withTooltip(path, () => [boundary]) : path;
  });
  const connectors = edges.filter((edge) => edge.connector).map(({ connector: box, ends: [source] }) =>
    withTooltip(svg("g", { class: "connector", onclick: () => goToNode(state.scope, source) },
      frame(box, { rx: 9, fill: nodeFill(nodes[source]) }),
      svg("text", { x: box[0] + box[2] / 2, y: box[1] + 13 }, `↑ ${shortened(nodes[source].label, 10)}`)),
    () => [`${nodes[source].label} ${nodes[source].type}`, faint("It is far above. Click to go there.")]));
  const boxes = nodes.map((node, number) => {
    const x = node.box[0] + node.box[2] / 2, y = node.box[1];
    return svg("g", { class: node.stored ? "node stored" : "node", onclick: () => chooseNode(number) },
      frame(node.box, { fill: nodeFill(node) }),
      svg("text", { x, y: y + 16 }, shortened(node.label, 19)),
      svg("text", { x, y: y + 30, class: "faint" }, shortened(node.type, 25)));
  });
  const root = board([paths, connectors, boxes]);
  root.mark = () => {
    for (const [number, box] of boxes.entries()) {
      box.classList.toggle("same", marks(nodes[number], state.site));
      box.classList.toggle("chosen", number === state.node);
    }
    for (const [i, path] of paths.entries()) path.classList.toggle("chosen", edges[i].ends.includes(state.node));
  };
  return root;
}

function breadcrumbs(number) {
  const scope = data.scopes[number], name = scope.name ?? `Plan ${scope.plan + 1}`;
  const own = number === state.scope ? html("b", {}, name) : link(name, () => chooseScope(number));
  return scope.parent === null ? [own] : [...breadcrumbs(scope.parent), " › ", own];
}

let lastGraph = null;  // Kept, with its zoom, while other views are shown.

function graphView() {
  const { graph } = state;
  if (lastGraph?.graph === graph && lastGraph.scope === state.scope) return lastGraph;
  const root = tensorGraph(graph), fit = () => root.fit(graph.size);
  const view = html("div", { class: "stack" },
    html("div", { class: "toolbar" }, html("span", { id: "where" }, breadcrumbs(state.scope)), link("Fit all", fit)), root);
  let width = null;  // When it was last drawn.
  view.reveal = () => {
    const weight = (node) => data.sites[node.sites[0]]?.seconds ?? 0;
    const marked = graph.nodes.filter((node) => marks(node, state.site));
    const own = marked.filter((node) => node.sites[0] === state.site);
    const chosen = graph.nodes[state.node] ?? own[own.length >> 1] ?? marked.at(-1);
    if (root.fitting(graph.size) >= 0.6) fit();
    else root.centre((chosen ?? graph.nodes.reduce((a, b) => (weight(b) > weight(a) ? b : a))).box);
    width = root.clientWidth;
  };
  view.draw = () => {
    root.mark();
    if (width === null) view.reveal();
    root.move((root.clientWidth - width) / 2, 0);
    width = root.clientWidth;
  };
  return lastGraph = Object.assign(view, { graph, scope: state.scope });
}

// It is as wide as the details, which scroll. `onBlock` takes the number of one that is clicked.
function controlFlow({ boxes, edges, size: [width, height] }, onBlock) {
  const paths = edges.map(({ route, kind, ends: [, to] }) => {
    const head = boxes[to].kind === "block" ? `url(#${kind})` : "none";
    return svg("path", { class: `jump ${kind}`, d: curve(route), "marker-end": head });
  });
  const shapes = boxes.map(({ box, kind, lines }, number) =>
    svg("g", kind === "block" ? { class: kind, onclick: () => onBlock(number) } : { class: `tag ${kind}` },
      frame(box), lines.map((line, i) => svg("text", { x: box[0] + 7, y: box[1] + 15 + 14 * i }, line))));
  const look = { viewBox: `-6 -6 ${width + 12} ${height + 12}`, style: `max-width: ${width + 12}px` };
  return svg("svg", look, ["always", "taken", "not-taken"].map(arrowhead), paths, shapes);
}
