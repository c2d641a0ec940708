// Draws panels with Plotly, each only while it is near the screen, and keeps their steps in line.
"use strict";

const state = { data: null, numbers: null, run: 0, zoom: null, isDrawing: false };
const MOST_POINTS = 2000, MOST_IN_LEGEND = 10, MOST_ROW_LABELS = 20;
const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };

const byId = (id) => document.getElementById(id);
const array = ([offset, length, width]) => new (width === 8 ? Float64Array : Float32Array)(state.numbers, offset, length);
// Plotly reads tags, entities and %{...} in labels.
const asText = (name) => name.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const rounded = (value) => String(Number(value.toPrecision(3)));

function spaced(count, most) {
  const stride = Math.max((count - 1) / (most - 1), 1);
  return Array.from({ length: Math.min(count, most) }, (_, at) => Math.round(at * stride));
}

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

function lineTraces(panel, range) {
  const named = new Set(spaced(panel.lines.length, panel.mostInLegend ?? MOST_IN_LEGEND));
  return panel.lines.map((line, index) => {
    const { x, y } = shownPoints(line.steps ?? array(line.x), line.values ?? array(line.y), range);
    const lonely = y.map((value, at) => value !== null && (y[at - 1] ?? null) === null && (y[at + 1] ?? null) === null);
    return {
      x, y, type: "scatter", name: asText(line.label), showlegend: line.label !== "" && !line.isMinor && named.has(index),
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
  const ticks = panel.scale === "linear" ? [low, (low + high) / 2, high] : [low, Math.sqrt(low * high), high];
  const unit = panel.scale === "ratio" ? "x" : "", colours = state.data.colours.heat[panel.scale];
  return [{
    x, type: "heatmap", y: isNamed ? panel.rows.map((_, row) => row) : panel.rows, hoverongaps: false,
    z: rows.map((row) => row.map((value) => (Number.isFinite(value) ? scaled(Math.max(value, low)) : null))),
    customdata: rows, text: isNamed ? panel.rows.map((name) => x.map(() => asText(name))) : undefined,
    zmin: scaled(low), zmax: scaled(high), colorscale: colours.map((colour, at) => [at / (colours.length - 1), colour]),
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: ticks.map(scaled), ticktext: ticks.map((it) => rounded(it) + unit) },
    hovertemplate: `${isNamed ? "%{text}" : "%{y:.3~g}"}<br>${panel.xLabel} %{x:d}: <b>%{customdata:.4~g}${unit}</b><extra></extra>`,
  }];
}

function verticalAxis(panel) {
  const axis = { fixedrange: true, automargin: true, gridcolor: "#edf0f3", zeroline: false, exponentformat: "e", minexponent: 6, separatethousands: true };
  if (panel.lines) {
    return { ...axis, type: panel.log ? "log" : "linear", rangemode: panel.zero ? "tozero" : "normal", minorloglabels: "complete" };
  }
  if (typeof panel.rows[0] !== "string") return { ...axis, showgrid: false };
  const tickvals = spaced(panel.rows.length, MOST_ROW_LABELS);
  return { ...axis, showgrid: false, autorange: "reversed", tickvals, ticktext: tickvals.map((row) => asText(panel.rows[row])) };
}

function layout(panel, range, width) {
  const incidents = range ? (panel.runs ?? [state.data.runs[state.run]]).flatMap((run) => run.incidents) : [];
  const beside = panel.lines?.length > 5 && width > 900;
  const shapes = Object.entries(state.data.colours.severity).flatMap(([severity, color]) => {
    const steps = incidents.filter((it) => it.severity === severity).map((it) => `M${it.step},0L${it.step},1`);
    return steps.length ? [{ type: "path", path: steps.join(""), yref: "paper", line: { color, width: 1.2, dash: "dot" } }] : [];
  });
  return {
    shapes, margin: { l: 46, r: 10, t: 6, b: 36 }, font: { family: "system-ui, sans-serif", size: 11, color: "#4a5361" },
    plot_bgcolor: panel.lines ? "#fff" : "#ccc", hovermode: "closest", hoverlabel: { bgcolor: "#fff" },
    showlegend: Boolean(panel.lines) && (beside || panel.lines.filter((line) => !line.isMinor).length <= 6),
    legend: beside ? { font: { size: 10 } } : { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { size: 10 } },
    xaxis: {
      title: { text: panel.xLabel, standoff: 4, font: { size: 11 } }, range: range && [...range], fixedrange: !range, zeroline: false,
      showgrid: Boolean(panel.lines), gridcolor: "#edf0f3", exponentformat: "none",
      dtick: !range && panel.x?.[1] <= 16 ? 1 : undefined,
    },
    yaxis: verticalAxis(panel),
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
  const traces = panel.lines ? lineTraces(panel, range) : heatTraces(panel);
  await Plotly.react(chart, traces, layout(panel, range, chart.clientWidth), CONFIG);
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
