// The section in which one looks at single tensors.

const MOST_LINES = 16, MOST_MATCHES = 300;
const picked = { tensor: null };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function offer(select, values, wanted, label = String) {
  select.replaceChildren(...values.map((value) => element("option", { value, textContent: label(value) })));
  select.value = [wanted, values[0]].find((value) => values.includes(value)) ?? "";
}

const tensorLabel = ([name, cycle]) => (cycle === null ? name : `${name}, cycle ${cycle}`);

// NaN stands where the tensor has no row. A restart breaks the line.
function tensorPoints(grid, figure, row) {
  const all = array(grid.steps), figures = array(grid.figures[figure]), steps = [], values = [];
  all.forEach((step, at) => {
    const value = figures[row * all.length + at];
    if (Number.isNaN(value)) return;
    if (step <= steps.at(-1)) steps.push(NaN), values.push(NaN);
    steps.push(step), values.push(value);
  });
  return { steps, values };
}

function matching(keys, filter) {
  const within = keys.filter(([name, , layer]) => layer === filter || name === filter);
  return within.length ? within : keys.filter(([name]) => name.toLowerCase().includes(filter.toLowerCase()));
}

function showTensors(wanted = byId("signal").value || "grad") {
  const { runs, colours, runColours } = state.data, own = runs[state.run];
  byId("tensors").hidden = Object.keys(own.tensors).length === 0;
  if (byId("tensors").hidden) return;
  offer(byId("signal"), Object.keys(own.tensors), wanted);
  const signal = byId("signal").value, grid = own.tensors[signal];
  offer(byId("figure"), Object.keys(grid.figures), byId("figure").value);
  const figure = byId("figure").value, labels = matching(grid.keys, byId("filter").value).map(tensorLabel);
  const single = labels.length === 1 ? labels[0] : labels.find((label) => label === picked.tensor);

  byId("matches").replaceChildren(...labels.slice(0, MOST_MATCHES).map((label) =>
    element("button", { textContent: label, ariaPressed: String(label === single), onclick: () => pick(label === single ? null : label) })));
  if (labels.length > MOST_MATCHES) byId("matches").append(element("small", {}, `and ${labels.length - MOST_MATCHES} more`));

  const line = (run, label, look) => {
    const its = run.tensors[signal], row = its?.figures[figure] ? its.keys.findIndex((key) => tensorLabel(key) === label) : -1;
    return row < 0 ? [] : [{ ...tensorPoints(its, figure, row), ...look }];
  };
  const lines = single
    ? runs.flatMap((run, at) => line(run, single, { label: runs.length > 1 ? run.name : "", colour: runColours[at] }))
    : labels.slice(0, MOST_LINES).flatMap((label, at) => line(own, label, {
      label, colour: colours.lines[at % colours.lines.length], style: at < colours.lines.length ? "solid" : "dashed",
      source: [signal, byId("filter").value, label],
    }));
  const values = lines.flatMap((it) => it.values).filter(Number.isFinite);
  const log = Math.min(...values) > 0 && Math.max(...values) > 10 * Math.min(...values);
  const several = `${labels.length > MOST_LINES ? `the first ${MOST_LINES} of ` : ""}${labels.length} tensors`;
  byId("tensor-title").textContent = `${signal} ${figure}: ${single ?? several}`;
  byId("tensor-notes").textContent = grid.notes.join("; ");
  const absence = labels.length ? "no finite values" : "no tensor has such a name";
  show(byId("tensor-chart"), { lines: values.length ? lines : [], log, absence, xLabel: "step", runs: single && runs });
  drawStale();
}

function pick(label) {
  picked.tensor = label;
  showTensors();
}

function openTensors(signal, filter, tensor = null) {
  byId("filter").value = filter;
  picked.tensor = tensor;
  showTensors(signal);
  byId("tensors").scrollIntoView();
}
