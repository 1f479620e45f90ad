// A row for each device's queue. They are canvases, as there may be hundreds of thousands of events.

let timelineWindow = null;  // It outlasts the view.

function hatching(pen) {
  const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 }), brush = tile.getContext("2d");
  brush.fillStyle = "#e3e6ec", brush.strokeStyle = "#8892a2";
  brush.fillRect(0, 0, 6, 6);
  brush.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
  return pen.createPattern(tile, "repeat");
}

// Each has events, as [number, from, to], and says what a number stands for.
function timelineRows({ tracks, misses }) {
  const compiling = {
    label: "Compiling",
    events: data.plans.flatMap((plan, number) => plan.compiled.map((times) => [number, ...times]))
      .sort((a, b) => a[1] - b[1]),
    paint: () => CLOCK_PAINTS[1],
    name: (number) => `plan ${number + 1}`,
    about(number) {
      const { again, line } = data.plans[number];
      return [again && changeText(again), lineLabel(line)];
    },
    choose: (number) => choosePlan(number, false),
  };
  const python = {
    label: "Not replayed",
    events: misses,
    paint: () => CLOCK_PAINTS[2],
    name: (number) => data.summary.misses[number].function,
    about: (number) => [data.summary.misses[number].cause, lineLabel(data.summary.misses[number].line)],
  };
  const queues = tracks.map(({ device, queue, events }) => ({
    label: `${device} ${queue}`,
    events,
    paint: (number) => data.sites[number].isKernel && hue(data.sites[number].colour, 72),
    name: (number) => (data.sites[number].source ? `from ${data.sites[number].source}` : data.sites[number].name),
    title: (number) => data.sites[number].name,
    about: (number) => [devicesOf(data.sites[number]), lineLabel(data.sites[number].line)],
    choose: (number) => chooseSite(number, false),
    isQueue: true,
  })).sort((a, b) => inOrder(a.label.replace(" ", ":0 "), b.label.replace(" ", ":0 ")));
  return [compiling, ...(misses.length ? [python] : []), ...queues];
}

function drawRow(row, canvas) {
  const [pen, toX] = timelineWindow.begin(canvas), width = canvas.clientWidth, height = canvas.clientHeight - 6;
  const copy = hatching(pen), chosen = [];
  let covered = -1;  // Events within a pixel that is already painted are skipped.
  for (const [number, from, to] of row.events) {
    const left = Math.max(toX(from), 0), right = Math.min(toX(to), width);
    if (right < left) continue;
    if (row.isQueue && number === state.site && !(right < chosen.at(-1)?.[0] + 1)) chosen.push([left, right]);
    if (right < covered) continue;
    pen.fillStyle = row.paint(number) || (right - left > 3 ? copy : "#8892a2");
    pen.fillRect(left, 3, Math.max(right - left - 0.5, 1), height);
    covered = Math.max(right, left + 1);
    pen.fillStyle = INK;
    if (right - left > 36) pen.fillText(shortened(row.name(number), (right - left - 6) / 6.5 | 0), left + 3, height / 2 + 7);
  }
  pen.strokeStyle = ACCENT, pen.lineWidth = 2;
  for (const [left, right] of chosen) pen.strokeRect(left, 2, Math.max(right - left, 1), height + 2);
}

// The event under the pointer, or else the nearest within a few pixels.
function eventAt(row, canvas, x) {
  const time = timelineWindow.timeAt(x, canvas);
  let nearest = null, least = 3 * timelineWindow.span / canvas.clientWidth;
  for (const event of row.events) {
    const distance = Math.max(event[1] - time, time - event[2], 0);
    if (distance < least) nearest = event, least = distance;
  }
  return nearest;
}

// The whole program, with a frame round the part that is shown.
function drawOverview(rows, canvas) {
  const [pen, width, height] = blank(canvas), { start, span, end } = timelineWindow, scale = width / end;
  for (const row of [...rows].reverse()) {
    pen.fillStyle = row.isQueue ? CLOCK_PAINTS[0] : row.paint();
    let covered = -1;
    for (const [, from, to] of row.events) {
      if (to * scale < covered) continue;
      covered = Math.max(to * scale, from * scale + 1);
      pen.fillRect(from * scale, 6, covered - from * scale, height - 12);
    }
  }
  pen.strokeStyle = INK, pen.lineWidth = 2;
  pen.strokeRect(start * scale, 1, Math.max(span * scale, 1), height - 2);
}

async function timelineView() {
  const history = await unpack(data.timeline), rows = timelineRows(history);
  const showRun = (plan) => plan?.typicalRun && timelineWindow.around(...plan.typicalRun);
  const chosenPlan = () => data.plans[data.scopes[state.scope].plan];
  if (!timelineWindow) {
    timelineWindow = new TimeWindow(history.end);
    showRun(chosenPlan());
  }
  const overview = html("canvas"), axis = timelineWindow.follow(html("canvas")), scroller = html("div", { id: "tracks" });
  const moveTo = (time) => timelineWindow.show(time - timelineWindow.span / 2, time + timelineWindow.span / 2);
  for (const kind of ["pointerdown", "pointermove"]) {
    overview.addEventListener(kind, (event) => event.buttons && moveTo(event.offsetX / overview.clientWidth * history.end));
  }
  const canvases = rows.map((row) => {
    const canvas = timelineWindow.follow(html("canvas"), (dy) => (scroller.scrollTop -= dy));
    canvas.addEventListener("click", ({ offsetX }) => {
      const event = eventAt(row, canvas, offsetX);
      if (event) row.choose?.(event[0]);
    });
    scroller.append(track(row.label, withTooltip(canvas, ({ offsetX }) => {
      const [number, from, to] = eventAt(row, canvas, offsetX) ?? [];
      return to !== undefined && [html("b", {}, (row.title ?? row.name)(number)),
        `${seconds(to - from)}, at ${from.toFixed(6)} s`, ...row.about(number)];
    })));
    return canvas;
  });
  const view = html("div", { class: "stack" },
    html("div", { class: "toolbar" },
      link("Whole program", () => timelineWindow.show(0, history.end)),
      link("One run", () => showRun(chosenPlan())),
      legend([[`linear-gradient(90deg, ${hue(1, 72)} 50%, ${hue(2, 72)} 50%)`, "kernel"], [COPY, "copy"],
        [CLOCK_PAINTS[1], "compiling"], [CLOCK_PAINTS[2], "jitted call, not replayed"]]),
      history.leftOut > 0 && html("span", { class: "reason" }, `The last ${count(history.leftOut, "run")} are not shown.`)),
    track("Program", overview, "thin"), track("", axis, "thin"), scroller);
  view.draw = timelineWindow.redraw = () => {
    drawOverview(rows, overview);
    timelineWindow.drawAxis(axis);
    rows.forEach((row, i) => drawRow(row, canvases[i]));
  };
  view.reveal = () => {
    const { start, span } = timelineWindow, wanted = new Set(state.site === null ? chosenPlan().sites : [state.site]);
    const isShown = ([site, from, to]) => wanted.has(site) && to > start && from < start + span;
    if (!history.tracks.some(({ events }) => events.some(isShown))) showRun(chosenPlan());
  };
  return view;
}
