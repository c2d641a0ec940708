// Reads [{frames, transformations}], and prints what Grafana's own code makes of each as [[{name: values}]].
const storage = { getItem() {}, setItem() {} };
globalThis.window = { location: { href: "" }, localStorage: storage, addEventListener() {} };
const { lastValueFrom } = require("rxjs");
const data = require("@grafana/data");

data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((it) => ({ id: it.id, name: it.name, transformation: it })),
);

async function columns({ frames, transformations }) {
  const result = await lastValueFrom(data.transformDataFrame(transformations, frames.map(data.toDataFrame)));
  return result.map((frame) =>
    Object.fromEntries(frame.fields.map((it) => [data.getFieldDisplayName(it, frame, result), it.values])),
  );
}

Promise.all(JSON.parse(require("fs").readFileSync(0)).map(columns)).then((all) => console.log(JSON.stringify(all)));
