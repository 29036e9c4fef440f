// Live and held memory over the events, with the live bytes stacked by the lines that hold most at the peak.

const PLOT = { left: 62, right: 8, top: 18, bottom: 218, height: 240 };

function lastAtOrBefore(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    [low, high] = sorted[middle] <= value ? [middle, high] : [low, middle - 1];
  }
  return low;
}

// The smallest of 1, 2, 5, 10, ... that is at least `rough`.
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return [1, 2, 5, 10].find((digit) => digit * power >= rough) * power;
}

class TimelineChart {
  constructor(device, moment, view) {
    this.data = device.chart;
    this.moment = moment;
    this.view = view; // outlives the chart, so that choosing another moment keeps the zoom
    this.end = this.data.event.at(-1) + 1;
    this.named = device.moments[0].holders.slice(0, this.data.bands.length);
    this.restColour = this.named.length ? "other" : "c0";
    this.canvas = picture(PLOT.height, "Live and held memory over time", (pen, width) => this.draw(pen, width));
    this.reset = el("button.push", "Show all");
    this.reset.onclick = this.canvas.ondblclick = () => this.zoom(null);
    this.canvas.onpointerdown = (pointer) => {
      this.dragFrom = this.eventAt(pointer.offsetX);
      this.canvas.setPointerCapture(pointer.pointerId);
    };
    this.canvas.onpointermove = (pointer) => this.hover(pointer);
    this.canvas.onpointerup = (pointer) => this.endDrag(pointer);
    this.canvas.onpointerleave = this.canvas.onpointercancel = () => {
      this.cursor = this.dragFrom = null;
      hideTip();
      this.canvas.redraw();
    };
  }

  get range() {
    return this.view.range ?? [0, this.end];
  }

  xOf(event) {
    const [from, to] = this.range;
    return PLOT.left + ((event - from) / (to - from)) * this.plotWidth;
  }

  eventAt(x) {
    const [from, to] = this.range;
    return from + Math.min(Math.max((x - PLOT.left) / this.plotWidth, 0), 1) * (to - from);
  }

  // The point that a column of pixels shows: its highest, so that no peak is lost.
  pointAt(x) {
    const { event, live } = this.data;
    let best = lastAtOrBefore(event, this.eventAt(x));
    for (let i = best, to = this.eventAt(x + 1); i < event.length && event[i] < to; i++) {
      if (live[i] > live[best]) best = i;
    }
    return best;
  }

  zoom(range) {
    this.view.range = range;
    this.canvas.redraw();
  }

  endDrag(pointer) {
    if (this.dragFrom == null) return;
    const [from, to] = [this.dragFrom, this.eventAt(pointer.offsetX)].sort((a, b) => a - b);
    this.dragFrom = null;
    this.zoom(this.xOf(to) - this.xOf(from) > 4 ? [Math.floor(from), Math.ceil(to)] : this.view.range);
  }

  hover(pointer) {
    const { event, time_us, live, held, bands } = this.data;
    const i = this.pointAt(pointer.offsetX);
    this.cursor = this.eventAt(pointer.offsetX);
    this.canvas.redraw();
    const rest = bands.reduce((left, band) => left - band[i], live[i]);
    showTip(pointer, [
      [null, `Event ${count(event[i])}`, time_us && `${count(Math.round(time_us[i] / 100) / 10)} ms`],
      held && [null, "Held", size(held[i])],
      [null, "Live", size(live[i])],
      ...this.named.map((holder, band) => bands[band][i] && [`c${band}`, holderName(holder), size(bands[band][i])]),
      bands.length && rest && ["other", "other lines", size(rest)],
    ]);
  }

  draw(pen, width) {
    const { live, held, bands } = this.data;
    this.plotWidth = Math.max(width - PLOT.left - PLOT.right, 1);
    this.reset.style.visibility = this.view.range ? "visible" : "hidden";
    const points = Array.from({ length: this.plotWidth }, (_, column) => this.pointAt(PLOT.left + column));
    const top = Math.max(1024, ...points.map((i) => (held ?? live)[i])) * 1.04;
    const yOf = (bytes) => PLOT.bottom - (bytes / top) * (PLOT.bottom - PLOT.top);
    const outline = (level) => {
      pen.beginPath();
      points.forEach((i, column) => [0, 1].forEach((side) => pen.lineTo(PLOT.left + column + side, yOf(level(i)))));
    };
    const area = (colour, level) => {
      outline(level);
      pen.lineTo(PLOT.left + this.plotWidth, PLOT.bottom);
      pen.lineTo(PLOT.left, PLOT.bottom);
      pen.fillStyle = paint(colour);
      pen.fill();
    };
    if (held) area("idle", (i) => held[i]);
    this.drawAxes(pen, top, yOf);
    area(this.restColour, (i) => live[i]);
    for (let band = bands.length - 1; band >= 0; band--) {
      area(`c${band}`, (i) => bands.slice(0, band + 1).reduce((sum, levels) => sum + levels[i], 0));
    }
    if (held) {
      outline((i) => held[i]);
      pen.strokeStyle = paint("ink");
      pen.stroke();
    }
    this.drawMarks(pen);
  }

  drawAxes(pen, top, yOf) {
    const unit = 1024 ** unitOf(top);
    const step = roundStep(top / unit / 6) * unit;
    pen.textAlign = "right";
    for (let bytes = 0; bytes <= top; bytes += step) {
      pen.fillStyle = paint("line");
      pen.fillRect(PLOT.left, Math.round(yOf(bytes)), this.plotWidth, 1);
      pen.fillStyle = paint("muted");
      pen.fillText(`${+(bytes / unit).toFixed(1)} ${UNITS[unitOf(top)]}`, PLOT.left - 8, yOf(bytes));
    }
    const [from, to] = this.range;
    const stride = roundStep(Math.max(((to - from) * 110) / this.plotWidth, 1));
    pen.textAlign = "center";
    for (let event = Math.ceil(from / stride) * stride; event < to; event += stride) {
      if (this.xOf(event) < this.plotWidth + PLOT.left - 20) pen.fillText(count(event), this.xOf(event), PLOT.bottom + 14);
    }
  }

  drawMarks(pen) {
    const [from, to] = this.range;
    const rule = (colour, event, y, height) => {
      pen.fillStyle = paint(colour);
      if (event >= from && event <= to) pen.fillRect(Math.round(this.xOf(event)), y, 1, height);
    };
    const across = (colour, event) => rule(colour, event, PLOT.top - 2, PLOT.bottom - PLOT.top + 2);
    this.data.steps.forEach((event) => rule("ink", event + 0.5, PLOT.bottom, 5));
    this.data.ooms.forEach((event) => across("alarm", event + 0.5));
    const marked = this.moment.event + 0.5;
    across(this.moment.name === "failure" ? "alarm" : "ink", marked);
    if (marked >= from && marked <= to) {
      pen.textAlign = this.xOf(marked) > this.plotWidth - 20 ? "right" : "center";
      pen.fillText(`${this.moment.name}: ${size(this.moment.live_bytes)}`, this.xOf(marked), 7);
    }
    if (this.cursor == null) return;
    across("muted", this.cursor);
    if (this.dragFrom == null) return;
    pen.globalAlpha = 0.25;
    pen.fillRect(this.xOf(this.dragFrom), PLOT.top, this.xOf(this.cursor) - this.xOf(this.dragFrom), PLOT.bottom - PLOT.top);
  }
}

function timelineSection(device, moment, view) {
  const chart = new TimelineChart(device, moment, view);
  const steps = device.chart.steps.length ? " Ticks mark steps." : "";
  const section = card(
    "Memory over time",
    `By allocator event. Drag to zoom.${steps}`,
    chart.canvas,
    legend([
      ...chart.named.map((holder) => [holderColour(holder), holder.source.startsWith("(") ? holderName(holder) : withoutFolders(holder.source)]),
      [chart.restColour, chart.named.length ? "other lines" : "live"],
      ...(device.chart.held ? [["idle", "held, not live"]] : []),
    ]),
  );
  section.firstChild.append(chart.reset);
  return section;
}
