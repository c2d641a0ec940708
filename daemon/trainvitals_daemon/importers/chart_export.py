"""The header of a chart that Weights & Biases exports: `RUN - NAME`, then with `__MIN` and `__MAX` added."""


def split_runs(cells: list[str]) -> tuple[list[str], list[str]]:
    """The runs that a header names, and its cells without them. Those of the extremes become blank."""
    cells = [cell.strip() for cell in cells]
    lowered = set(map(str.lower, cells))
    runs, renamed = dict[str, None](), dict[str, str]()
    for cell in cells:
        run, _, name = cell.rpartition(" - ")
        if run and f"{(key := cell.lower())}__min" in lowered:
            runs[run] = None
            renamed |= {key: name, f"{key}__min": "", f"{key}__max": ""}
    return list(runs), [renamed.get(cell.lower(), cell) for cell in cells]
