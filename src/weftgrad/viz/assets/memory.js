// Memory over time, and what held it at each device's peak.

let memoryWindow = null;  // It outlasts the view.

const deviceInk = (number) => hue(number + 1.6, 42);

// The last sample that is not after the time, or -1.
function sampleAt(samples, time) {
  let low = -1, high = samples.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (samples[middle][0] <= time) low = middle;
    else high = middle;
  }
  return low;
}

function drawMemory(devices, canvas, scale) {
  const [pen, toX] = memoryWindow.begin(canvas), { clientWidth: width, clientHeight: height } = canvas;
  const top = 1.12 * most(devices, ({ peak }) => peak[1]) || 1, toY = (size) => height - 1 - size / top * height;
  const ticks = evenTicks(0, top, 5).filter((tick) => tick && toY(tick) > 8);
  refill(scale, ticks.map((tick) => html("span", { style: `top: ${toY(tick) - 9}px` }, bytes(tick))));
  pen.fillStyle = RULE;
  for (const tick of ticks) pen.fillRect(0, Math.round(toY(tick)), width, 1);
  devices.forEach(({ samples, peak }, number) => {
    const [first, last] = [0, width].map((x) => sampleAt(samples, memoryWindow.timeAt(x, canvas)));
    const line = new Path2D();
    let y = toY(samples[first]?.[1] ?? 0);
    line.moveTo(0, y);
    for (const [time, size] of samples.slice(first + 1, last + 1)) {
      line.lineTo(toX(time), y);
      line.lineTo(toX(time), y = toY(size));
    }
    line.lineTo(width, y);
    pen.strokeStyle = pen.fillStyle = deviceInk(number);
    pen.stroke(line);
    pen.fill(new Path2D(`M${toX(peak[0])} ${toY(peak[1]) - 2}l-5 -8h10z`));
  });
}

function peakTable({ device, peak: [time, size], held }, number) {
  const from = ([first, ...others]) =>
    [siteLink(first), others.length > 0 && faint(` and ${count(others.length, "other")}`)];
  const row = ({ bytes: amount, line, makers, plan }, isPart) => [
    html("div", { class: "bar", style: `--share: ${100 * amount / size}%` }, bytes(amount)),
    plan !== null ? ["Temporaries of ", planLink(plan)]
      : isPart ? html("span", { class: "part" }, from(makers))
      : ["Tensors", Number.isInteger(makers[0]) && [" from ", from(makers)]],
    lineOfCode(line)];
  const rows = held.flatMap((x) => [row(x, false), ...x.parts.slice(0, 4).map((part) => row(part, true))]);
  const onTimeline = async () => {
    const run = data.plans[held.find((x) => x.plan !== null)?.plan]?.typicalRun, length = run ? run[1] - run[0] : 1e-3;
    await openView("Timeline");
    timelineWindow.around(time - length / 2, time + 1.5 * length);
  };
  const heading = [` ${device}: at most ${bytes(size)}, first at `, link(seconds(time), onTimeline)];
  return [html("h2", {}, swatch(deviceInk(number)), heading),
    table(`peak-${number}`, [["Size", "figure rate"], ["Held by", "holder"], ["Line", ""]], rows, 9)];
}

async function memoryView() {
  const history = await unpack(data.memory), devices = history.devices.sort((a, b) => inOrder(a.device, b.device));
  memoryWindow ??= new TimeWindow(history.end);
  const axis = memoryWindow.follow(html("canvas")), canvas = memoryWindow.follow(html("canvas"));
  withTooltip(canvas, ({ offsetX }) => {
    const time = memoryWindow.timeAt(offsetX, canvas);
    return [`At ${time.toFixed(6)} s`,
      ...devices.map(({ device, samples }) => `${device}: ${bytes(samples[sampleAt(samples, time)]?.[1] ?? 0)}`)];
  });
  const chart = track("", canvas, "chart");
  const view = html("div", { class: "stack" },
    html("div", { class: "toolbar" }, link("Whole program", () => memoryWindow.show(0, history.end)),
      legend(devices.map(({ device }, number) => [deviceInk(number), device])), faint("▼ the peak")),
    track("", axis, "thin"), chart, html("div", { class: "report", id: "peaks" }, devices.map(peakTable)));
  view.draw = memoryWindow.redraw = () => {
    memoryWindow.drawAxis(axis);
    drawMemory(devices, canvas, chart.firstChild);
  };
  return view;
}
