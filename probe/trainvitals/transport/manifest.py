"""The numbered list of everything that a rank has reported on."""

from trainvitals import notices
from trainvitals.protocol.frames import MAX_ENTRIES, MAX_NAME_LENGTH, Entry


class Manifest:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._ids: dict[Entry, int] = {}

    def id_of(self, entry: Entry) -> int:
        """Raises OverflowError past the limit, which turns off the part that asked."""
        known = self._ids.get(entry)
        if known is None:
            if len(self.entries) == MAX_ENTRIES:
                raise OverflowError(f"a rank can report on at most {MAX_ENTRIES} tensors")
            known = self._ids[entry] = len(self.entries)
            position = entry.position._replace(stack=fit_name(entry.position.stack))
            self.entries.append(
                entry._replace(name=fit_name(entry.name), layer=fit_name(entry.layer), position=position)
            )
        return known


def fit_name(name: str) -> str:
    """Long names keep both ends, where they usually differ."""
    name = notices.encodable(name)
    if len(name) <= MAX_NAME_LENGTH:
        return name
    notices.note(f"names are cut to {MAX_NAME_LENGTH} characters.")
    half = MAX_NAME_LENGTH // 2
    return f"{name[: half - 1]}…{name[-half:]}"
