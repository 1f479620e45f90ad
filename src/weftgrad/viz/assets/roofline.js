// Each kernel's rate, against its operations for each byte.

const MARGIN = { left: 96, right: 24, top: 14, bottom: 44 };

// It has a tick at each power of ten, and takes a value to [0, 1].
function logAxis(values) {
  const low = Math.floor(-most(values, (x) => -Math.log10(x)) - 0.05), high = Math.ceil(most(values, Math.log10) + 0.05);
  const ticks = Array.from({ length: high - low + 1 }, (_, i) => Number(`1e${low + i}`));
  return { ticks, place: (value) => (Math.log10(value) - low) / (high - low) };
}

function drawRoofline(root, dots, roofs) {
  const across = logAxis(dots.map((dot) => dot.intensity)), up = logAxis(dots.map((dot) => dot.rate));
  const width = root.clientWidth - MARGIN.left - MARGIN.right, floor = root.clientHeight - MARGIN.bottom;
  const toX = (value) => MARGIN.left + across.place(value) * width;
  const toY = (value) => floor - up.place(value) * (floor - MARGIN.top);
  const lines = roofs.map(({ peak, speed, ink }) => {
    const first = Math.max(across.ticks[0], up.ticks[0] / speed);
    const corners = [[first, first * speed], [peak / speed, peak], [across.ticks.at(-1), peak]];
    return svg("polyline", { class: "roof", stroke: ink, points: corners.map(([x, y]) => [toX(x), toY(y)]).join(" ") });
  });
  const circles = dots.map(({ site, number, intensity, rate }) => withTooltip(svg("circle", {
    class: number === state.site ? "point same" : "point", fill: hue(site.colour, 60),
    cx: toX(intensity), cy: toY(rate), r: 3 + 11 * Math.sqrt(site.seconds / dots[0].site.seconds),
    onclick: () => chooseSite(number),
  }), () => [html("b", {}, site.name), `${site.device}: ${figures(site)}`, lineLabel(site.line)]));
  refill(root,
    across.ticks.map((tick) => [svg("path", { class: "grid", d: `M${toX(tick)} ${MARGIN.top}V${floor}` }),
      svg("text", { x: toX(tick), y: floor + 18, "text-anchor": "middle" }, String(tick))]),
    up.ticks.map((tick) => [svg("path", { class: "grid", d: `M${MARGIN.left} ${toY(tick)}h${width}` }),
      svg("text", { x: MARGIN.left - 6, y: toY(tick) + 4, "text-anchor": "end" }, flops(tick))]),
    svg("text", { x: MARGIN.left + width / 2, y: floor + 36, "text-anchor": "middle" }, "operations for each byte"),
    lines, circles);
}

function rooflineView() {
  const dots = data.sites
    .map((site, number) => ({ site, number, intensity: site.ops / site.bytes, rate: site.ops / site.seconds }))
    .filter(({ site }) => site.ops > 0 && site.bytes > 0 && site.seconds > 0)
    .sort((a, b) => b.site.seconds - a.site.seconds);
  if (!dots.length) return html("p", {}, "No kernel has done any arithmetic.");
  const kindOf = ({ site }) => site.device.split(":")[0];
  const roofs = [...new Set(dots.map(kindOf))].sort(inOrder).map((device, number) => {
    const own = dots.filter((dot) => kindOf(dot) === device), ink = deviceInk(number);
    return { device, ink, peak: most(own, (dot) => dot.rate), speed: most(own, (dot) => dot.rate / dot.intensity) };
  });
  const root = svg("svg"), best = roofs.map(({ device, ink, peak, speed }) =>
    [ink, `best on ${device}: ${flops(peak)}, ${bandwidth(speed)}`]);
  const view = html("div", { class: "stack" }, html("div", { class: "toolbar" }, legend(best)), root);
  view.draw = () => drawRoofline(root, dots, roofs);
  return view;
}
