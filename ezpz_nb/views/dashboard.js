// Turns each <ezpz-dashboard> whose points have arrived from a static picture into live plotly charts.
// User text only ever enters the page through textContent, or escaped for plotly.

const COLUMNS = 7; // POINT_COLUMNS in protocol/metrics.py
const MAX_STATES = 64;
// After each millisecond of drawing, new points wait this many. The browser may share cores with the ranks.
const REST_RATIO = 15;
const SILENCE_MS = 15000; // three times LIVE_AT_LEAST_EVERY in session/metrics/dashboard.py

// One object for the whole page: each kernel loads this module anew, and an element can be defined only once.
globalThis.ezpzDashboards1 ??= {
  states: new Map(), // by dashboard id, the kernel's latest data
  charts: new Map(), // by dashboard id, a Chart for each place that shows it
  hosts: new Set(), // the <ezpz-dashboard> elements in the document
  names: {}, // by run id, the names given with --name
};
const page = globalThis.ezpzDashboards1;

const nameOf = (run) => page.names[run.id] ?? run.name;

// The run's name, or its alias if another of `runs` has that name too.
function labelAmong(run, runs) {
  const nameIsShared = runs.some((other) => other !== run && nameOf(other) === nameOf(run));
  return nameIsShared ? run.alias : nameOf(run);
}

function metricKeys(state) {
  return new Set(state.runs.flatMap((run) => run.curves.map((curve) => curve.key)));
}

function describeStep(curve, x) {
  const [, shift] = curve.shifts?.findLast(([start]) => start <= x) ?? [0, 0];
  const text = `step ${(x - shift).toLocaleString("en")}`;
  return shift ? `${text}, drawn at ${x.toLocaleString("en")}` : text;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function dot(colour) {
  const node = element("i", "ezpz-live-dot");
  if (colour) node.style.background = colour;
  return node;
}

function latestValue({ name, colour, curve }) {
  const node = element("span", "", curve.latest);
  node.title = name;
  node.style.color = colour;
  return node;
}

// Each update of the picture moves the chart to a new element, which ends the browser's own drag.
function dragAcrossUpdates(slider) {
  const THUMB = 16; // pixels
  slider.onpointerdown = () => {
    const drag = new AbortController();
    const follow = (event) => {
      if (!event.buttons) return drag.abort();
      const { left, width } = slider.getBoundingClientRect();
      if (!width) return;
      slider.value = (slider.max * (event.clientX - left - THUMB / 2)) / (width - THUMB);
      slider.oninput();
    };
    addEventListener("pointermove", follow, { signal: drag.signal });
    addEventListener("pointerup", () => drag.abort(), { signal: drag.signal });
  };
}

// Rebuilds the children only if `signature` has changed. Rebuilding under the pointer swallows clicks and tooltips.
function refill(node, signature, build) {
  const text = JSON.stringify(signature);
  if (node.signature !== text) node.replaceChildren(...build());
  node.signature = text;
}

const escapeForPlotly = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

// The same as read_series in series.py.
function readSeries(curve, smoothing) {
  const bytes = Uint8Array.from(atob(curve.points), (character) => character.charCodeAt(0));
  const points = new Float32Array(bytes.buffer);
  const line = { x: [], y: [] };
  const smooth = { x: [], y: [] };
  const band = { x: [], low: [], high: [] };
  let total = 0;
  let norm = 0;
  for (let offset = 0; offset < points.length; offset += COLUMNS) {
    const [dx1, y1, dx2, y2, mean, low, high] = points.subarray(offset, offset + COLUMNS);
    const x1 = dx1 + curve.origin;
    const x2 = dx2 + curve.origin;
    const middle = (x1 + x2) / 2;
    // The band reaches both ends of the line.
    if (offset === 0) band.x.push(curve.origin);
    else if (offset + COLUMNS === points.length) band.x.push(x2);
    else band.x.push(middle);
    band.low.push(low);
    band.high.push(high);
    if (Number.isNaN(y1)) continue;
    line.x.push(x1);
    line.y.push(y1);
    if (x1 !== x2 || y1 !== y2) {
      line.x.push(x2);
      line.y.push(y2);
    }
    total = smoothing * total + mean;
    norm = smoothing * norm + 1;
    smooth.x.push(middle);
    smooth.y.push(total / norm);
  }
  return { line, smooth, band };
}

const positiveOnly = (values) => values.filter((value) => value > 0);

function traces({ name, colour, curve }, smoothing, logScale) {
  const { line, smooth, band } = readSeries(curve, smoothing);
  const found = [];
  const withoutHover = { mode: "lines", hoverinfo: "skip" };
  if (curve.ranks > 1) {
    // A log scale cannot show 0 or less, so there the band stops at the least positive value.
    const floor = logScale ? Math.min(...positiveOnly([...band.low, ...band.high, ...line.y])) : -Infinity;
    const edge = (values) => ({
      ...withoutHover,
      x: band.x,
      y: values.map((y) => Math.max(y, floor)),
      line: { width: 0 },
    });
    found.push(edge(band.low));
    found.push({ ...edge(band.high), fill: "tonexty", fillcolor: `${colour}38` });
  }
  found.push({
    ...line,
    meta: "line",
    mode: line.x.length <= 20 ? "lines+markers" : "lines",
    marker: { size: 5 },
    opacity: smoothing ? 0.3 : 1,
    line: { color: colour, width: 1.5 },
    hoverlabel: { bgcolor: colour, bordercolor: colour, font: { color: "#fff", size: 11 } },
    text: line.x.map((x) => describeStep(curve, x)),
    hovertemplate: `%{y:.5~g} at %{text}<br>${escapeForPlotly(name)}, rank ${curve.rank}<extra></extra>`,
  });
  if (smoothing) found.push({ ...withoutHover, ...smooth, meta: "smooth", line: { color: colour, width: 2 } });
  return found;
}

// The least positive value on any line, or 0 if there is none.
function leastPositive(data) {
  const lines = data.filter((trace) => trace.meta === "line");
  const values = positiveOnly(lines.flatMap((trace) => trace.y));
  return values.length ? Math.min(...values) : 0;
}

// Plotly would give a constant a range of 1 on each side, in which a learning rate looks like 0.
function roomForConstant(data) {
  const values = new Set(data.flatMap((trace) => trace.y).filter(Number.isFinite));
  const [value] = values;
  if (values.size !== 1 || !value) return {};
  return { autorangeoptions: { minallowed: Math.min(0, 2 * value), maxallowed: Math.max(0, 2 * value) } };
}

// One metric. Its `entries` are the runs that have the metric, each as { name, colour, curve }.
class Panel {
  constructor(key) {
    this.latest = element("span", "ezpz-live-latest");
    this.spread = element("div", "ezpz-live-spread");
    this.flags = element("div", "");
    this.plot = element("div", "ezpz-live-plot");
    this.zoom = {}; // by axis, in the data's own units, so that it holds on either scale
    const name = element("span", "ezpz-live-key", key);
    name.title = key;
    const title = element("div", "ezpz-live-title", name, this.latest);
    this.root = element("div", "ezpz-live-panel", title, this.spread, this.plot, this.flags);
  }

  noteZoom() {
    for (const name of ["xaxis", "yaxis"]) {
      const { autorange, range, type } = this.plot.layout[name];
      if (autorange) this.zoom[name] = null;
      else if (type === "log") this.zoom[name] = range.map((end) => 10 ** end);
      else this.zoom[name] = [...range];
    }
  }

  linearRange(name) {
    const zoom = this.zoom[name];
    return zoom ? { autorange: false, range: [...zoom] } : { autorange: true };
  }

  // `least` is the lowest value to show. The user may have zoomed on the linear scale, to 0 or below.
  logRange(least) {
    if (!this.zoom.yaxis) return { autorange: true };
    const [low, high] = this.zoom.yaxis;
    if (high <= 0) return { autorange: true };
    const positiveLow = low > 0 ? low : Math.min(least, high / 10);
    return { autorange: false, range: [Math.log10(positiveLow), Math.log10(high)] };
  }

  yAxis(data, logScale) {
    const least = logScale ? leastPositive(data) : 0;
    if (!least) return { ...this.linearRange("yaxis"), ...roomForConstant(data), type: "linear", nticks: 6 };
    const values = this.zoom.yaxis ?? data.flatMap((trace) => trace.y);
    const shown = values.map((y) => (y > 0 ? y : least));
    const ratio = Math.max(...shown) / Math.min(...shown);
    // With six ticks over one or two decades, Plotly labels every digit, and 60 to 100 overlap.
    const nticks = ratio > 8 && ratio < 100 ? 3 : 6;
    return { ...this.logRange(least), type: "log", nticks };
  }

  drawText(entries, flagged, width, nameRuns) {
    const notices = flagged.map(({ name, curve }) => (nameRuns ? `${name}: ${curve.flag.text}` : curve.flag.text));
    refill(this.flags, notices, () => notices.map((notice) => element("div", "ezpz-live-flag", notice)));
    const room = width > 400 ? 4 : 2;
    this.latest.replaceChildren(...entries.slice(0, room).map(latestValue));
    const { curve } = entries[0];
    const parts = [];
    if (curve.rank !== 0) parts.push(`rank ${curve.rank}`);
    if (curve.spread) parts.push(`${curve.ranks} ranks: ${curve.spread}`);
    this.spread.textContent = parts.join(" · ");
  }

  draw(entries, { logScale, smoothing }, width, height, nameRuns) {
    const flagged = entries.filter((entry) => entry.curve.flag);
    this.drawText(entries, flagged, width, nameRuns);
    // The first run is drawn last, and so on top.
    const data = [...entries].reverse().flatMap((entry) => traces(entry, smoothing, logScale));
    const axis = { zeroline: false, gridcolor: "rgba(128,128,128,.2)", exponentformat: "SI", automargin: true };
    const marker = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: "#e5484d", width: 1, dash: "dot" } };
    const layout = {
      width,
      height,
      margin: { l: 36, r: 4, t: 4, b: 22, pad: 3 },
      showlegend: false,
      hovermode: "x",
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { size: 10.5, family: "inherit" },
      xaxis: {
        ...axis,
        ...this.linearRange("xaxis"),
        type: "linear",
        showgrid: false,
        nticks: Math.round(width / 55),
        hoverformat: ",d",
      },
      yaxis: { ...axis, ...this.yAxis(data, logScale), minorloglabels: "complete" },
      shapes: flagged.map(({ curve: { flag } }) => ({ ...marker, x0: flag.x, x1: flag.x })),
    };
    page.plotly.react(this.plot, data, layout, { displayModeBar: false, doubleClick: "autosize", showTips: false });
    if (!this.listens) this.plot.on("plotly_relayout", () => this.noteZoom());
    this.listens = true;
  }

  dispose() {
    page.plotly.purge(this.plot);
    this.root.remove();
  }
}

// One dashboard: its runs, its controls and a Panel for each metric.
class Chart {
  constructor(state) {
    this.id = state.id;
    this.options = { logScale: state.logScale, smoothing: state.smoothing };
    this.compared = new Set(); // the ids of the runs that are overlaid
    this.offered = new Set(); // the cell's earlier runs, which are overlaid once, and which the user may then remove
    this.panels = new Map();
    this.runs = element("div", "ezpz-live-runs");
    this.age = element("div", "ezpz-live-age");
    this.compare = element("div", "ezpz-live-compare");
    this.grid = element("div", "ezpz-live-panels");
    this.figures = element("div", "ezpz-live-figures");
    this.strip = element("div", "ezpz-live-strip");
    this.warnings = element("div", "ezpz-live-warnings");
    this.notes = element("div", "ezpz-live-notes");
    const bar = element("div", "ezpz-live-bar", this.runs, this.controls());
    const below = [this.figures, this.warnings, this.strip, this.notes];
    this.root = element("div", "ezpz-live", bar, this.age, this.compare, this.grid, ...below);
    this.resizeObserver = new ResizeObserver(() => {
      const width = this.root.clientWidth;
      if (width && (width !== this.width || this.stale)) this.request();
    });
    this.observers = [
      this.resizeObserver,
      new IntersectionObserver((entries) => {
        this.visible = entries.at(-1).isIntersecting;
        if (this.stale) this.request();
      }),
    ];
    this.observers.forEach((observer) => observer.observe(this.root));
  }

  controls() {
    const log = Object.assign(element("input", ""), { type: "checkbox", checked: this.options.logScale });
    const smooth = Object.assign(element("input", ""), { type: "range", min: 0, max: 0.98, step: 0.02 });
    smooth.value = this.options.smoothing;
    dragAcrossUpdates(smooth);
    const readControls = () => {
      this.options = { logScale: log.checked, smoothing: Number(smooth.value) };
      this.request();
    };
    log.oninput = readControls;
    smooth.oninput = readControls;
    const labels = [element("label", "", log, "Log scale"), element("label", "", "Smoothing", smooth)];
    return element("div", "ezpz-live-controls", ...labels);
  }

  // Draws at the next frame. A chart that is off the screen, or in a hidden tab, waits until it is seen again.
  request() {
    this.stale = true;
    if (this.frame) return;
    this.frame = requestAnimationFrame(() => {
      this.frame = null;
      const isFirstDrawing = !this.width;
      if (!this.root.clientWidth) this.awaitWidth();
      else if (this.visible || isFirstDrawing) this.draw();
    });
  }

  // A change of theme hides the page too briefly for an observer to notice. Observing anew reports the next size.
  awaitWidth() {
    this.resizeObserver.unobserve(this.root);
    this.resizeObserver.observe(this.root);
  }

  // Draws new points, once the rest after the last drawing is over.
  refresh() {
    if (this.timer) return;
    const delay = (this.restsUntil ?? 0) - performance.now();
    this.timer = setTimeout(() => {
      this.timer = null;
      this.request();
    }, delay);
  }

  draw() {
    const began = performance.now();
    const state = page.states.get(this.id);
    if (!state) return;
    this.stale = false;
    this.width = this.root.clientWidth;
    for (const id of state.earlier ?? []) {
      if (!this.offered.has(id)) this.compared.add(id);
      this.offered.add(id);
    }
    const others = this.comparable(state);
    const overlaid = [...this.compared].flatMap((id) => others.filter((run) => run.id === id));
    const shown = [...state.runs, ...overlaid];
    const labelOf = (run) => labelAmong(run, [...state.runs, ...others]);
    const colourOf = (run) => (shown.includes(run) ? page.colours[shown.indexOf(run) % page.colours.length] : null);
    const progress = (run) => (run.rate && !state.stale ? `${run.step} · ${run.rate}` : run.step);
    const heading = (run) =>
      element("div", "", dot(colourOf(run)), element("b", "", labelOf(run)), element("span", "", progress(run)));
    this.runs.replaceChildren(...state.runs.map(heading));
    this.drawCompareButtons(others.map((run) => ({ id: run.id, label: labelOf(run), colour: colourOf(run) })));
    this.drawPanels(state, shown.map((run) => ({ name: labelOf(run), colour: colourOf(run), curves: run.curves })));
    this.drawStatus(state);
    this.restsUntil = performance.now() + Math.min(2000, REST_RATIO * (performance.now() - began));
  }

  // A stale chart leaves out what was true only at the time: the ranks' states and the snapshot's age.
  drawStatus(state) {
    const time = new Date(1000 * state.sent).toLocaleString();
    this.age.textContent = state.stale
      ? `This chart is from ${time}, before the cell had ended. The kernel has sent nothing since.`
      : "";
    const strip = state.stale ? [] : state.strip;
    const notes = state.snapshot && !state.stale ? [...state.notes, state.snapshot] : state.notes;
    refill(this.strip, strip, () => strip.map((cell) => rankCell(cell, strip.length > 8)));
    refill(this.warnings, state.warnings, () => state.warnings.map((text) => element("div", "", text)));
    refill(this.notes, notes, () => notes.map((note) => element("div", "", note)));
  }

  // The latest runs of this kernel's other dashboards that share a metric with this one.
  comparable(state) {
    const keys = metricKeys(state);
    const byId = new Map();
    for (const other of [...page.states.values()].sort((a, b) => a.sent - b.sent)) {
      if (other.feed !== state.feed) continue;
      for (const run of other.runs) {
        byId.delete(run.id); // so that it moves to the end
        if (run.curves.some((curve) => keys.has(curve.key))) byId.set(run.id, run);
      }
    }
    state.runs.forEach((run) => byId.delete(run.id));
    const latestFirst = [...byId.values()].reverse();
    return latestFirst.filter((run, index) => index < 6 || this.compared.has(run.id));
  }

  drawCompareButtons(choices) {
    refill(this.compare, choices, () => {
      if (!choices.length) return [];
      return ["Compare with", ...choices.map((choice) => this.compareButton(choice))];
    });
  }

  // Only a run that is overlaid has a colour.
  compareButton({ id, label, colour }) {
    const button = element("button", "", label);
    if (colour) button.prepend(dot(colour));
    button.setAttribute("aria-pressed", colour ? "true" : "false");
    button.onclick = () => {
      if (this.compared.has(id)) this.compared.delete(id);
      else this.compared.add(id);
      this.request();
    };
    return button;
  }

  drawSingleValues(keys, entriesOf) {
    const signature = keys.map((key) => [key, entriesOf(key).map(({ colour, curve }) => [colour, curve.latest])]);
    const figure = (key) => element("span", "", key, ...entriesOf(key).map(latestValue));
    refill(this.figures, signature, () => keys.map(figure));
  }

  drawPanels(state, shown) {
    const entries = shown.flatMap((run) => run.curves.map((curve) => ({ ...run, curve })));
    const entriesOf = (key) => entries.filter(({ curve }) => curve.key === key);
    // A metric with one value is shown as a number, unless all are such, as in single_values in series.py.
    const all = [...metricKeys(state)];
    const withCurve = all.filter((key) => entriesOf(key).some(({ curve }) => curve.count !== 1 || curve.flag));
    const keys = new Set(withCurve.length ? withCurve : all);
    this.drawSingleValues(all.filter((key) => !keys.has(key)), entriesOf);
    for (const [key, panel] of this.panels) {
      if (keys.has(key)) continue;
      this.panels.delete(key);
      panel.dispose();
    }
    // As few rows as the width allows, filled evenly.
    const mostColumns = Math.max(1, Math.floor(this.width / 290));
    const rows = Math.ceil(keys.size / mostColumns);
    const columns = Math.ceil(keys.size / rows);
    const width = Math.min(820, Math.floor((this.width - 8 * (columns - 1)) / columns));
    this.grid.style.gridTemplateColumns = `repeat(${columns}, ${width}px)`;
    for (const [index, key] of [...keys].entries()) {
      if (!this.panels.has(key)) this.panels.set(key, new Panel(key));
      const panel = this.panels.get(key);
      const occupant = this.grid.children[index] ?? null;
      if (occupant !== panel.root) this.grid.insertBefore(panel.root, occupant);
      panel.draw(entriesOf(key), this.options, Math.max(80, width - 22), width > 400 ? 190 : 150, shown.length > 1);
    }
  }

  dispose() {
    this.observers.forEach((observer) => observer.disconnect());
    this.panels.forEach((panel) => panel.dispose());
    this.root.remove();
  }
}

function rankCell({ label, state, memory }, crowded) {
  const text = [label, state, memory].filter(Boolean).join(" · ");
  const compact = crowded && state !== "stuck" && state !== "dead";
  const node = element("span", "ezpz-live-rank", dot());
  if (compact) node.classList.add("ezpz-live-compact");
  else node.append(text);
  node.dataset.state = state;
  node.title = text;
  return node;
}

// Each update of the picture replaces the element, and its chart moves over to the new one.
function mount(host) {
  const state = page.states.get(host.dataset.id);
  if (!state || !page.plotly || host.querySelector(":scope > .ezpz-live")) return;
  if (!page.charts.has(state.id)) page.charts.set(state.id, []);
  const charts = page.charts.get(state.id);
  let chart = charts.find((each) => !each.root.isConnected);
  if (!chart) {
    chart = new Chart(state);
    charts.push(chart);
    chart.request();
  }
  host.append(chart.root);
}

function refreshCharts(isAffected) {
  for (const [id, charts] of page.charts) {
    if (isAffected(id, charts)) charts.forEach((chart) => chart.refresh());
  }
}

// Nothing more comes for this dashboard, so it must not look live. A newer state replaces this one.
function markStale(state) {
  state.stale = state.running;
  refreshCharts((id) => id === state.id);
}

// `feed` tells the kernels apart.
function receive(text, feed) {
  const state = { ...JSON.parse(text), feed };
  const earlier = page.states.get(state.id);
  clearTimeout(earlier?.silence);
  if (state.running) state.silence = setTimeout(() => markStale(state), SILENCE_MS);
  page.states.delete(state.id); // so that it moves to the end
  page.states.set(state.id, state);
  for (const id of [...page.states.keys()].slice(0, -MAX_STATES)) {
    page.states.delete(id);
    page.charts.get(id)?.forEach((chart) => chart.dispose());
    page.charts.delete(id);
  }
  page.hosts.forEach(mount);
  // Other dashboards are affected too: they offer a new one's runs, and may be overlaying this one's.
  refreshCharts((id, charts) => id === state.id || !earlier || charts.some((chart) => chart.compared.size > 0));
}

function install(model) {
  page.colours = model.get("colours");
  document.head.append(element("style", "", model.get("sheet")));
  customElements.define(
    "ezpz-dashboard",
    class extends HTMLElement {
      connectedCallback() {
        page.hosts.add(this);
        mount(this);
      }

      disconnectedCallback() {
        page.hosts.delete(this);
      }
    },
  );
}

// Returns a function for when the kernel or the connection to it is lost.
function showDashboards(model) {
  if (!customElements.get("ezpz-dashboard")) install(model);
  const rename = () => {
    Object.assign(page.names, model.get("names"));
    for (const charts of page.charts.values()) charts.forEach((chart) => chart.request());
  };
  model.on("change:names", rename);
  rename();
  const feed = Symbol("kernel");
  let isLoading = false;
  model.on("msg:custom", async ({ dashboard }) => {
    if (!dashboard) return;
    receive(dashboard, feed);
    if (page.plotly || isLoading) return;
    isLoading = true;
    const plotly = await loadPlotly(model);
    page.plotly ??= plotly; // another kernel's may have come first
    page.hosts.forEach(mount);
  });
  return () => [...page.states.values()].filter((state) => state.feed === feed).forEach(markStale);
}

export default {
  initialize({ model }) {
    const markAllStale = showDashboards(model);
    const replay = Replay.start(model);
    const kernel = jupyterLabKernel(model);
    const noteStatus = (_, status) => {
      if (kernel.connectionStatus !== "connected" || KERNEL_IS_GONE.includes(status)) markAllStale();
    };
    kernel?.statusChanged.connect(noteStatus);
    model.send({ topic: "dashboards" });
    return () => {
      kernel?.statusChanged.disconnect(noteStatus);
      markAllStale();
      replay?.stop();
    };
  },
};
