// Lays out the sections, overlays runs, and keeps a live page up to date.

const POLL_MILLISECONDS = 2000, MOST_OVERLAID = 4, AROUND_INCIDENT = 15;

// A panel of a few lines shows them for every run that has it, in that run's colour.
function overlaid(sheet, panel) {
  const { runs, runColours } = state.data;
  if (runs.length === 1 || !panel.lines || panel.lines.length > MOST_OVERLAID) return panel;
  const twins = runs.map((run) => run.sheets.find((it) => it.name === sheet.name)?.panels.find((it) => it.title === panel.title));
  if (twins.some((twin) => twin?.lines?.length > MOST_OVERLAID)) return panel;
  const lines = twins.flatMap((twin, run) => {
    const solid = (twin?.lines ?? []).filter((line) => line.style === "solid");
    return (twin?.lines ?? []).map((line) => ({
      ...line, colour: runColours[run],
      label: [runs[run].name, line.label].filter(Boolean).join(": "), isMinor: solid.length > 0 && line.style !== "solid",
      dash: ["solid", "dot", "dashdot", "longdash"][solid.indexOf(line)],
    }));
  });
  return { ...panel, lines, runs, log: twins.some((twin) => twin?.log) };
}

function section(sheet) {
  const cards = sheet.panels.map((panel) => {
    const isTall = typeof panel.rows?.[0] === "string" && panel.rows.length > 16;
    return element("div", { className: "card" }, element("h3", {}, panel.title), element("div", { className: `chart${isTall ? " tall" : ""}` }));
  });
  const panels = element("div", { className: "panels" }, ...cards);
  panels.style.setProperty("--columns", sheet.columns);
  return element("section", { id: `sheet-${sheet.name}` }, element("h2", {}, `${sheet.title} `, element("small")), panels);
}

function showRun() {
  const sheets = state.data.runs[state.run].sheets, holder = byId("sheets");
  const outline = JSON.stringify(sheets.map((sheet) => [sheet.name, sheet.panels.map((panel) => panel.title)]));
  if (holder.outline !== outline) {
    for (const chart of holder.querySelectorAll(".chart")) nearScreen.unobserve(chart), Plotly.purge(chart);
    holder.replaceChildren(...sheets.map(section));
    holder.outline = outline;
  }
  sheets.forEach((sheet, at) => {
    holder.children[at].querySelector("small").textContent = sheet.notes.join("; ");
    holder.children[at].querySelectorAll(".chart").forEach((chart, index) => show(chart, overlaid(sheet, sheet.panels[index])));
  });
  showTensors();
  const titles = { summary: "Verdict", ...Object.fromEntries(sheets.map((sheet) => [`sheet-${sheet.name}`, sheet.title])) };
  if (!byId("tensors").hidden) titles.tensors = "Single tensors";
  offer(byId("contents"), Object.keys(titles), byId("contents").value, (id) => titles[id]);
  return zoomTo(state.zoom);
}

async function load(data) {
  const bytes = Uint8Array.fromBase64?.(data.arrays) ?? Uint8Array.from(atob(data.arrays), (it) => it.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  Object.assign(state, { numbers: await new Response(stream).arrayBuffer(), data });
  offer(byId("run"), data.runs.map((_, at) => at), state.run, (at) => data.runs[at].name);
  byId("run").parentElement.hidden = data.runs.length === 1;
  await showRun();
}

async function follow() {
  const query = new URLSearchParams(location.search);
  query.set("version", state.data.version);
  try {
    const response = await fetch(`/content?${query}`);
    if (!response.ok) throw new Error(await response.text());
    const newer = await response.json();
    if (newer) {
      byId("summary").innerHTML = newer.summary;
      await load(newer);
    }
    byId("state").textContent = `Live, at step ${allSteps()[1]}`;
  } catch (error) {
    byId("state").textContent = `Not live: ${error.message}`;
  }
  setTimeout(follow, POLL_MILLISECONDS);
}

function readAgain(steps) {
  const query = new URLSearchParams(location.search);
  steps ? query.set("steps", steps) : query.delete("steps");
  location.search = query;
}

byId("summary").onclick = ({ target: { dataset } }) => {
  if (!dataset.step) return;
  state.run = byId("run").value = state.data.runs.findIndex((run) => run.name === dataset.run);
  state.zoom = [Number(dataset.step) - AROUND_INCIDENT, Number(dataset.end) + AROUND_INCIDENT];
  byId("filter").value = dataset.name;
  showRun();
  byId("sheets").scrollIntoView();
};
byId("zoom").onsubmit = (event) => {
  event.preventDefault();
  const [first, last] = [byId("first").valueAsNumber, byId("last").valueAsNumber].sort((a, b) => a - b);
  zoomTo(first < last ? [first, last] : [first - 1, last + 1]);
};
byId("reset").onclick = () => (state.data.version && new URLSearchParams(location.search).has("steps") ? readAgain(null) : zoomTo(null));
byId("detail")?.addEventListener("click", () => readAgain(["first", "last"].map((id) => Math.max(byId(id).value, 0)).join(":")));
byId("contents").onchange = ({ target }) => byId(target.value).scrollIntoView();
byId("run").onchange = ({ target }) => ((state.run = Number(target.value)), showRun());
byId("signal").onchange = byId("figure").onchange = () => showTensors();
byId("filter").oninput = () => pick(null);

const embedded = JSON.parse(byId("data").textContent);
load(embedded).then(() => embedded.live && follow());
