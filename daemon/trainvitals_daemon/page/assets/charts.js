// Draws panels with Plotly, each only while it is near the screen, and keeps their steps in line.
"use strict";

const state = { data: null, numbers: null, run: 0, zoom: null, isDrawing: false };
const MOST_POINTS = 2000, MOST_NAMED_ABOVE = 8, WIDE = 900;
const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };

const byId = (id) => document.getElementById(id);
const array = ([offset, length, width]) => new (width === 8 ? Float64Array : Float32Array)(state.numbers, offset, length);
// Plotly reads tags, entities and %{...} in labels.
const asText = (name) => name.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const rounded = (value) => String(Number(value.toPrecision(3)));

function allSteps() {
  const ends = state.data.runs.flatMap((run) => run.steps);
  return [Math.min(...ends), Math.max(...ends)];
}

// The points in the zoom and one beyond each end. Of many, each stretch's lowest and highest.
function shownPoints(x, y, range) {
  const inside = new Uint32Array(x.length), [first, last] = range ?? [-Infinity, Infinity], kept = [];
  let count = 0;
  for (let at = 0; at < x.length; at++) {
    const isOutside = (x[at] < first && !(x[at + 1] >= first)) || (x[at] > last && !(x[at - 1] <= last));
    if (!isOutside) inside[count++] = at;
  }
  const width = count > MOST_POINTS ? Math.ceil((2 * count) / MOST_POINTS) : 1;
  for (let start = 0; start < count; start += width) {
    const chosen = new Set();
    let low = inside[start], high = low;
    for (let place = start; place < Math.min(start + width, count); place++) {
      const at = inside[place];
      if (Number.isNaN(x[at])) chosen.add(at);
      if (!Number.isFinite(y[at])) continue;
      if (!Number.isFinite(y[low])) low = high = at;
      if (y[at] < y[low]) low = at;
      if (y[at] > y[high]) high = at;
    }
    kept.push(...[...chosen.add(low).add(high)].sort((a, b) => a - b));
  }
  const known = (values) => kept.map((at) => (Number.isFinite(values[at]) ? values[at] : null));
  return { x: known(x), y: known(y) };
}

// A narrow chart has room only for the ends of a scale of colours.
function namedLines(panel, width) {
  const named = panel.lines.filter((line) => line.label !== "" && !line.isMinor);
  const fits = width > WIDE || named.length <= (width > WIDE / 2 ? MOST_NAMED_ABOVE : MOST_NAMED_ABOVE / 2);
  return fits ? named : [named[0], named.at(-1)];
}

function lineTraces(panel, range, width) {
  const named = new Set(namedLines(panel, width));
  return panel.lines.map((line) => {
    const { x, y } = shownPoints(line.steps ?? array(line.x), line.values ?? array(line.y), range);
    const lonely = y.map((value, at) => value !== null && (y[at - 1] ?? null) === null && (y[at + 1] ?? null) === null);
    return {
      x, y, type: "scatter", name: asText(line.label), showlegend: named.has(line),
      mode: line.style === "points" ? "markers" : lonely.includes(true) ? "lines+markers" : "lines",
      marker: { color: line.colour, size: line.style === "points" ? 6 : lonely.includes(true) ? lonely.map((it) => 5 * it) : 0, line: { width: 0 }, opacity: 1 },
      line: { color: line.colour, width: 1.4, dash: line.dash ?? (line.style === "dashed" ? "dash" : "solid") },
      opacity: line.style === "faint" ? 0.35 : 1,
      hovertemplate: `${line.label && asText(line.label) + "<br>"}${panel.xLabel} %{x:d}: <b>%{y:.4~g}</b><extra></extra>`,
    };
  });
}

function heatTraces(panel) {
  const x = Array.from(array(panel.x)), values = array(panel.values), isNamed = typeof panel.rows[0] === "string";
  const scaled = panel.scale === "linear" ? (value) => value : Math.log10, [low, high] = panel.limits;
  const rows = panel.rows.map((_, row) => Array.from(values.subarray(row * x.length, (row + 1) * x.length)));
  const unit = panel.scale === "ratio" ? "x" : "", colours = state.data.colours.heat[panel.scale];
  return [{
    x, type: "heatmap", y: isNamed ? panel.rows.map((_, row) => row) : panel.rows, hoverongaps: false,
    z: rows.map((row) => row.map((value) => (Number.isFinite(value) ? scaled(Math.max(value, low)) : null))),
    customdata: rows, text: isNamed ? panel.rows.map((name) => x.map(() => asText(name))) : undefined,
    zmin: scaled(low), zmax: scaled(high), colorscale: colours.map((colour, at) => [at / (colours.length - 1), colour]),
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: panel.ticks?.map(scaled), ticktext: panel.ticks?.map((it) => rounded(it) + unit) },
    hovertemplate: `${isNamed ? "%{text}" : "%{y:.3~g}"}<br>${panel.xLabel} %{x:d}: <b>%{customdata:.4~g}${unit}</b><extra></extra>`,
  }];
}

// Over one or two decades Plotly would label every digit, and they would overlap.
function logTicks(traces) {
  const values = traces.flatMap((trace) => trace.y).filter((value) => value > 0);
  const spread = values.reduce((a, b) => Math.max(a, b), 0) / values.reduce((a, b) => Math.min(a, b), Infinity);
  return { type: "log", tickformat: "~g", minorloglabels: "complete", dtick: spread > 5 && spread < 100 ? "D2" : undefined };
}

function verticalAxis(panel, traces) {
  const axis = { fixedrange: true, automargin: true, gridcolor: "#edf0f3", zeroline: false, exponentformat: "e", minexponent: 6, separatethousands: true };
  if (panel.log) return { ...axis, ...logTicks(traces) };
  if (panel.lines) return { ...axis, type: "linear", rangemode: panel.zero ? "tozero" : "normal" };
  if (typeof panel.rows[0] !== "string") return { ...axis, showgrid: false };
  const tickvals = panel.labelled;
  return { ...axis, showgrid: false, autorange: "reversed", tickvals, ticktext: tickvals.map((row) => asText(panel.rows[row])) };
}

// Across a map, a line would cover the very cells that it points at.
function incidentShapes(panel) {
  const incidents = (panel.runs ?? [state.data.runs[state.run]]).flatMap((run) => run.incidents);
  const [spans, look] = panel.lines ? [[[0, 1]], { width: 1.2, dash: "dot" }] : [[[0, 0.03], [0.97, 1]], { width: 2.5 }];
  const marks = Object.entries(state.data.colours.severity).flatMap(([severity, color]) => {
    const strokes = incidents.filter((it) => it.severity === severity).flatMap(({ step }) => spans.map(([from, to]) => `M${step},${from}L${step},${to}`));
    return strokes.length ? [{ type: "path", path: strokes.join(""), yref: "paper", line: { color, ...look } }] : [];
  });
  const ring = { type: "circle", xsizemode: "pixel", ysizemode: "pixel", x0: -9, x1: 9, y0: -9, y1: 9 };
  return [...marks, ...(panel.origins ?? []).map(([xanchor, yanchor, color]) => ({ ...ring, xanchor, yanchor, line: { color, width: 1.5 } }))];
}

function layout(panel, traces, range, width) {
  // Wide charts lie one above the other, and equal margins keep their steps in line.
  const beside = width > WIDE, margin = { l: beside && panel.title ? 160 : 46, r: beside ? 180 : 10, t: 6, b: 36 };
  return {
    shapes: range ? incidentShapes(panel) : [], margin, font: { family: "system-ui, sans-serif", size: 11, color: "#4a5361" },
    plot_bgcolor: panel.lines ? "#fff" : "#ccc", hovermode: "closest", hoverlabel: { bgcolor: "#fff" },
    showlegend: Boolean(panel.lines),
    legend: beside ? { font: { size: 10 } } : { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { size: 10 } },
    xaxis: {
      title: { text: panel.xLabel, standoff: 4, font: { size: 11 } }, range: range && [...range], fixedrange: !range, zeroline: false,
      showgrid: Boolean(panel.lines), gridcolor: "#edf0f3", exponentformat: "none",
      dtick: !range && panel.x?.[1] <= 16 ? 1 : undefined,
    },
    yaxis: verticalAxis(panel, traces),
  };
}

async function draw(chart) {
  const panel = chart.panel, [first, last] = allSteps(), margin = Math.max((last - first) / 100, 0.5);
  const range = panel.xLabel === "step" ? (state.zoom ?? [first - margin, last + margin]) : undefined;
  chart.isStale = false;
  if (panel.lines?.length === 0) {
    Plotly.purge(chart);
    chart.textContent = panel.absence;
    chart.classList.add("empty");
    return;
  }
  const isNew = !chart.data;
  if (isNew) chart.textContent = "";
  chart.classList.remove("empty");
  const traces = panel.lines ? lineTraces(panel, range, chart.clientWidth) : heatTraces(panel);
  await Plotly.react(chart, traces, layout(panel, traces, range, chart.clientWidth), CONFIG);
  if (!isNew) return;
  chart.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoomTo([...chart.layout.xaxis.range]);
  });
  chart.on("plotly_doubleclick", () => zoomTo(null));
  chart.on("plotly_click", ({ points: [point] }) => {
    const { lines, signal, rows } = chart.panel;
    const source = lines ? lines[point.curveNumber].source : signal && [signal, rows[point.y]];
    if (source) openTensors(...source);
  });
}

const nearScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) target.isNear = isIntersecting;
  drawStale();
}, { rootMargin: "200px" });

// From the top, one at a time, so that the page stays responsive in between.
async function drawStale() {
  if (state.isDrawing) return;
  state.isDrawing = true;
  try {
    const next = () => [...document.querySelectorAll(".chart")].find((chart) => chart.isNear && chart.isStale);
    for (let chart = next(); chart; chart = next()) {
      await draw(chart);
      await new Promise((resume) => setTimeout(resume));
    }
  } finally {
    state.isDrawing = false;
  }
}

function show(chart, panel) {
  Object.assign(chart, { panel, isStale: true });
  nearScreen.observe(chart);
}

function zoomTo(range) {
  state.zoom = range;
  [byId("first").value, byId("last").value] = (range ?? allSteps()).map(Math.round);
  for (const chart of document.querySelectorAll(".chart")) chart.isStale ||= chart.panel?.xLabel === "step";
  return drawStale();
}
