"""Names as people type them."""

import difflib
from collections.abc import Collection


def plain_key(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else f"; there are {', '.join(known)}"
