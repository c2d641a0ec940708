"""Adds rows to a run's tables, as a daemon would."""

import json

import pandas as pd

from trainvitals_daemon.archive.format import CSV_TABLES, json_line, schema


def append(folder, node="node", attempt=1, segment=1, name=None, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "run.json").exists():
        (folder / "run.json").write_text(json.dumps({"format": 1, "run": name or folder.name}))
    for table, rows in tables.items():
        rows = [{"attempt": attempt, "revision": 0} | row for row in rows]
        path = folder / "nodes" / node / table / f"{attempt:04}-{segment:06}.jsonl"
        if table in CSV_TABLES:
            path = (path.parent / rows[0]["signal"] / path.name).with_suffix(".csv")
            frame = pd.DataFrame([{"sampled_fraction": 1} | row for row in rows], columns=list(schema(table)))
            data = frame.to_csv(index=False, header=not path.exists()).encode()
        else:
            data = b"".join(map(json_line, rows))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
    return folder
