// A stretch of the program's time that can be dragged and zoomed, for the timeline and for memory.

const INK = "#1d2430", FAINT = "#667085", RULE = "#d9dee7", ACCENT = "#1f5fd6";

function evenTicks(low, high, wanted) {
  const rough = (high - low) / wanted || 1, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) ticks.push(i * step);
  return ticks;
}

class TimeWindow {
  constructor(end) {
    this.end = end;
    this.redraw = () => {};
    this.show(0, end);
  }

  show(from, to) {
    this.span = Math.min(Math.max(to - from, 1e-7), this.end);
    this.start = Math.min(Math.max(from, 0), this.end - this.span);
    this.redraw();
  }

  around(from, to) {
    this.show(from - (to - from) / 30, to + (to - from) / 30);
  }

  // Lets the pointer steer it. `scrolled` takes the upward part of a drag.
  follow(canvas, scrolled) {
    onDrag(canvas, (dx, dy) => {
      const start = this.start - dx / canvas.clientWidth * this.span;
      this.show(start, start + this.span);
      scrolled?.(dy);
    });
    onZoom(canvas, (factor, x) => {
      const span = Math.max(this.span / factor ** 3, 1e-7);
      const start = this.timeAt(x, canvas) - x / canvas.clientWidth * span;
      this.show(start, start + span);
    });
    return canvas;
  }

  timeAt(x, canvas) {
    return this.start + x / canvas.clientWidth * this.span;
  }

  // Clears a canvas, rules it, and gives its pen and the x of each time.
  begin(canvas) {
    const [pen, width, height] = blank(canvas), toX = (time) => (time - this.start) / this.span * width;
    pen.fillStyle = RULE;
    for (const tick of this.ticks(width)) pen.fillRect(Math.round(toX(tick)), 0, 1, height);
    return [pen, toX];
  }

  ticks(width) {
    return evenTicks(this.start, this.start + this.span, width / 95);
  }

  // Close up, the ticks differ only in late digits, so the others count from the first.
  drawAxis(canvas) {
    const [pen, toX] = this.begin(canvas), ticks = this.ticks(canvas.clientWidth);
    const isClose = this.start > 10 * this.span;
    pen.fillStyle = FAINT;
    for (const [i, tick] of ticks.entries()) {
      const close = i ? `+${seconds(tick - ticks[0])}` : `${Number(tick.toPrecision(9))} s`;
      pen.fillText(isClose ? close : seconds(tick), toX(tick) + 4, 13);
    }
  }
}

function blank(canvas) {
  const { clientWidth, clientHeight } = canvas, pen = canvas.getContext("2d");
  canvas.width = clientWidth * devicePixelRatio, canvas.height = clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui";
  return [pen, clientWidth, clientHeight];
}

const track = (label, canvas, kind = "") =>
  html("div", { class: `track ${kind}` }, html("div", { class: "label" }, label), canvas);
const legend = (entries) =>
  html("div", { class: "legend" }, entries.map(([paint, ...text]) => html("span", {}, swatch(paint), text)));
