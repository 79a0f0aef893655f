// Turns each <ezpz-dashboard> whose points have arrived from a static picture into live plotly charts.
// User text only ever enters the page through textContent, or escaped for plotly.

const COLUMNS = 7; // POINT_COLUMNS in protocol/metrics.py
const KEPT_STATES = 64;
const REST = 15; // after drawing for 1 ms, new points wait this many: the browser may share cores with the ranks

// One for the page: each kernel loads this module anew, and an element can be defined only once.
const page = (globalThis.ezpzDashboards1 ??= { states: new Map(), charts: new Map(), hosts: new Set(), names: {} });

const nameOf = (run) => page.names[run.id] ?? run.name;
const labelAmong = (runs) => (run) => (runs.some((other) => other !== run && nameOf(other) === nameOf(run)) ? run.alias : nameOf(run));

function describeStep(curve, x) {
  const step = x - (curve.shifts?.findLast(([from]) => from <= x)?.[1] ?? 0);
  return `step ${step.toLocaleString("en")}${step === x ? "" : `, drawn at ${x.toLocaleString("en")}`}`;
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
  const node = Object.assign(element("span", "", curve.latest), { title: name });
  node.style.color = colour;
  return node;
}

// Each update of the picture moves the chart to a new element, which ends the browser's own drag.
function keepDragging(slider) {
  const THUMB = 16;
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

// Rebuilding a row under the pointer would swallow clicks and tooltips.
function refill(node, signature, build) {
  const text = JSON.stringify(signature);
  if (node.signature !== text) node.replaceChildren(...build());
  node.signature = text;
}

const forPlotly = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

function readSeries(curve, smoothing) {
  const points = new Float32Array(Uint8Array.from(atob(curve.points), (byte) => byte.charCodeAt(0)).buffer);
  const line = { x: [], y: [] }, smooth = { x: [], y: [] }, band = { x: [], low: [], high: [] };
  let total = 0, norm = 0;
  for (let at = 0; at < points.length; at += COLUMNS) {
    const [dx1, y1, dx2, y2, mean, low, high] = points.subarray(at, at + COLUMNS);
    const x1 = dx1 + curve.origin, x2 = dx2 + curve.origin, middle = (x1 + x2) / 2;
    band.x.push(at === 0 ? curve.origin : at + COLUMNS === points.length ? x2 : middle);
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

function traces({ name, colour, curve }, smoothing, logScale) {
  const { line, smooth, band } = readSeries(curve, smoothing);
  const found = [];
  const quiet = { mode: "lines", hoverinfo: "skip" };
  if (curve.ranks > 1) {
    const floor = logScale ? Math.min(...[...band.low, ...band.high, ...line.y].filter((y) => y > 0)) : -Infinity;
    const edge = (values) => ({ ...quiet, x: band.x, y: values.map((y) => Math.max(y, floor)), line: { width: 0 } });
    found.push(edge(band.low), { ...edge(band.high), fill: "tonexty", fillcolor: `${colour}38` });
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
    hovertemplate: `%{y:.5~g} at %{text}<br>${forPlotly(name)}, rank ${curve.rank}<extra></extra>`,
  });
  if (smoothing) found.push({ ...quiet, ...smooth, meta: "smooth", line: { color: colour, width: 2 } });
  return found;
}

class Panel {
  constructor(key) {
    this.latest = element("span", "ezpz-live-latest");
    this.spread = element("div", "ezpz-live-spread");
    this.flags = element("div", "");
    this.plot = element("div", "ezpz-live-plot");
    this.zoom = {}; // by axis, in the data's own units, so that it holds on either scale
    const name = element("span", "ezpz-live-key", key);
    name.title = key;
    this.root = element("div", "ezpz-live-panel", element("div", "ezpz-live-title", name, this.latest), this.spread, this.plot, this.flags);
  }

  noteZoom() {
    for (const name of ["xaxis", "yaxis"]) {
      const { autorange, range, type } = this.plot.layout[name];
      this.zoom[name] = autorange ? null : range.map((end) => (type === "log" ? 10 ** end : end));
    }
  }

  // `least` is the lowest value that a logarithmic axis has to show.
  range(name, least) {
    const ends = this.zoom[name];
    if (!ends || (least && ends[1] <= 0)) return { autorange: true };
    const low = ends[0] > 0 || !least ? ends[0] : Math.min(least, ends[1] / 10);
    return { autorange: false, range: [low, ends[1]].map((end) => (least ? Math.log10(end) : end)) };
  }

  draw(entries, { logScale, smoothing }, width, height, named) {
    const { curve } = entries[0];
    const flagged = entries.filter((entry) => entry.curve.flag);
    const notices = flagged.map((entry) => `${named ? `${entry.name}: ` : ""}${entry.curve.flag.text}`);
    refill(this.flags, notices, () => notices.map((notice) => element("div", "ezpz-live-flag", notice)));
    this.latest.replaceChildren(...entries.slice(0, width > 400 ? 4 : 2).map(latestValue));
    const whose = curve.rank ? `rank ${curve.rank}` : "";
    const spread = curve.spread && `${curve.ranks} ranks: ${curve.spread}`;
    this.spread.textContent = [whose, spread].filter(Boolean).join(" · ");
    const data = [...entries].reverse().flatMap((entry) => traces(entry, smoothing, logScale));
    const positive = data.flatMap((trace) => (trace.meta === "line" ? trace.y.filter((y) => y > 0) : []));
    const least = logScale && positive.length ? Math.min(...positive) : 0;
    // With six ticks over one or two decades, Plotly labels every digit, and 60 to 100 overlap.
    const shown = (this.zoom.yaxis ?? data.flatMap((trace) => trace.y)).map((y) => (y > 0 ? y : least));
    const ratio = least && Math.max(...shown) / Math.min(...shown);
    const nticks = ratio > 8 && ratio < 100 ? 3 : 6;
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
      xaxis: { ...axis, ...this.range("xaxis"), type: "linear", showgrid: false, nticks: Math.round(width / 55), hoverformat: ",d" },
      yaxis: { ...axis, ...this.range("yaxis", least), type: least ? "log" : "linear", nticks, minorloglabels: "complete" },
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

class Chart {
  constructor(state) {
    this.id = state.id;
    this.options = { logScale: state.logScale, smoothing: state.smoothing };
    this.compared = new Set();
    this.offered = new Set(); // the cell's earlier runs, which are compared until the user says no
    this.panels = new Map();
    for (const part of ["runs", "compare", "grid", "figures", "strip", "notes"]) {
      this[part] = element("div", part === "grid" ? "ezpz-live-panels" : `ezpz-live-${part}`);
    }
    const bar = element("div", "ezpz-live-bar", this.runs, this.controls());
    this.root = element("div", "ezpz-live", bar, this.compare, this.grid, this.figures, this.strip, this.notes);
    this.observers = [
      new ResizeObserver(() => this.root.clientWidth !== this.width && this.request()),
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
    keepDragging(smooth);
    log.oninput = smooth.oninput = () => {
      this.options = { logScale: log.checked, smoothing: Number(smooth.value) };
      this.request();
    };
    return element("div", "ezpz-live-controls", element("label", "", log, "Log scale"), element("label", "", "Smoothing", smooth));
  }

  // Charts that are off the screen, or in a hidden tab, cost nothing until they are seen again.
  request() {
    this.stale = true;
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if ((this.visible || !this.width) && this.root.clientWidth) this.draw();
    });
  }

  refresh() {
    this.timer ??= setTimeout(() => {
      this.timer = null;
      this.request();
    }, (this.restsUntil ?? 0) - performance.now());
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
    const shown = [...state.runs, ...[...this.compared].flatMap((id) => others.filter((run) => run.id === id))];
    const labelOf = labelAmong([...state.runs, ...others]);
    const colourOf = (run) => shown.includes(run) && page.colours[shown.indexOf(run) % page.colours.length];
    this.runs.replaceChildren(
      ...state.runs.map((run) =>
        element("div", "", dot(colourOf(run)), element("b", "", labelOf(run)), element("span", "", run.progress)),
      ),
    );
    refill(this.compare, others.map((run) => [run.id, labelOf(run), colourOf(run)]), () =>
      others.length ? ["Compare with", ...others.map((run) => this.compareButton(run, labelOf(run), colourOf(run)))] : [],
    );
    this.drawPanels(state, shown.map((run) => ({ name: labelOf(run), colour: colourOf(run), curves: run.curves })));
    refill(this.strip, state.strip, () => state.strip.map((cell) => rankCell(cell, state.strip.length > 8)));
    refill(this.notes, state.notes, () => state.notes.map((note) => element("div", "", note)));
    this.restsUntil = performance.now() + Math.min(2000, REST * (performance.now() - began));
  }

  // The latest runs of this kernel's other dashboards that share a metric with this one.
  comparable(state) {
    const keys = new Set(state.runs.flatMap((run) => run.curves.map((curve) => curve.key)));
    const byId = new Map();
    for (const other of [...page.states.values()].sort((a, b) => a.sent - b.sent)) {
      if (other.feed !== state.feed) continue;
      for (const run of other.runs) {
        byId.delete(run.id);
        if (run.curves.some((curve) => keys.has(curve.key))) byId.set(run.id, run);
      }
    }
    state.runs.forEach((run) => byId.delete(run.id));
    return [...byId.values()].reverse().filter((run, place) => place < 6 || this.compared.has(run.id));
  }

  compareButton(run, label, colour) {
    const button = element("button", "", ...(colour ? [dot(colour)] : []), label);
    button.setAttribute("aria-pressed", String(Boolean(colour)));
    button.onclick = () => {
      if (!this.compared.delete(run.id)) this.compared.add(run.id);
      this.request();
    };
    return button;
  }

  drawPanels(state, shown) {
    const entriesOf = (key) => shown.flatMap((run) => run.curves.filter((curve) => curve.key === key).map((curve) => ({ ...run, curve })));
    const all = [...new Set(state.runs.flatMap((run) => run.curves.map((curve) => curve.key)))];
    const curved = all.filter((key) => entriesOf(key).some(({ curve }) => curve.count !== 1 || curve.flag));
    const keys = new Set(curved.length ? curved : all); // as single_values in series.py
    const single = all.filter((key) => !keys.has(key)).map((key) => [key, entriesOf(key)]);
    refill(this.figures, single.map(([key, entries]) => [key, entries.map((each) => [each.colour, each.curve.latest])]), () =>
      single.map(([key, entries]) => element("span", "", key, ...entries.map(latestValue))),
    );
    for (const [key, panel] of this.panels) {
      if (!keys.has(key) && this.panels.delete(key)) panel.dispose();
    }
    const fit = Math.max(1, Math.floor(this.width / 290));
    const columns = Math.ceil(keys.size / Math.ceil(keys.size / fit));
    const width = Math.min(820, Math.floor((this.width - 8 * (columns - 1)) / columns));
    this.grid.style.gridTemplateColumns = `repeat(${columns}, ${width}px)`;
    for (const [place, key] of [...keys].entries()) {
      if (!this.panels.has(key)) this.panels.set(key, new Panel(key));
      const panel = this.panels.get(key);
      if (this.grid.children[place] !== panel.root) this.grid.insertBefore(panel.root, this.grid.children[place] ?? null);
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
  const node = element("span", `ezpz-live-rank${compact ? " ezpz-live-compact" : ""}`, dot(), compact ? "" : text);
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
    charts.push((chart = new Chart(state)));
    chart.request();
  }
  host.append(chart.root);
}

function receive(text, feed) {
  if (!text) return;
  const state = { ...JSON.parse(text), feed };
  const isNew = !page.states.delete(state.id);
  page.states.set(state.id, state);
  for (const id of [...page.states.keys()].slice(0, -KEPT_STATES)) {
    page.states.delete(id);
    page.charts.get(id)?.forEach((chart) => chart.dispose());
    page.charts.delete(id);
  }
  page.hosts.forEach(mount);
  for (const [id, charts] of page.charts) {
    if (isNew || id === state.id || charts.some((chart) => chart.compared.size)) charts.forEach((chart) => chart.refresh());
  }
}

async function loadPlotly(compressed) {
  const source = await new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  const module = { exports: {} };
  const theirs = globalThis.Plotly;
  new Function("module", "exports", "define", source)(module, module.exports);
  globalThis.Plotly = theirs; // leave the user's own figures their own version
  page.plotly = module.exports;
  page.hosts.forEach(mount);
}

function install(model) {
  page.colours = model.get("colours");
  page.loading = loadPlotly(model.get("library"));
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

export default {
  initialize({ model }) {
    if (!page.loading) install(model);
    const rename = () => {
      Object.assign(page.names, model.get("names"));
      for (const charts of page.charts.values()) charts.forEach((chart) => chart.request());
    };
    model.on("change:names", rename);
    rename();
    const feed = Symbol("kernel");
    for (let slot = 0; slot < model.get("slots"); slot++) {
      const read = () => receive(model.get(`slot${slot}`), feed);
      model.on(`change:slot${slot}`, read);
      read();
    }
    return keepPicturesSaved(model, () => [...page.states.values()].filter((state) => state.feed === feed));
  },
};
