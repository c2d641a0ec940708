"""The setting `print_structure`: what the probe found, with the shapes that one forward gave it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle.passes import Call
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.spelling import dtype_name
from trainvitals.signals.collector import Collector
from trainvitals.signals.nested import tensors_in
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "print_structure"


class Outline(Collector):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._printed = False
        self._sites: Sequence[Site] = ()
        # By site: its inputs, its outputs, and its calls in one forward.
        self._seen: dict[Site, tuple[str, str, int]] = {}

    def is_on(self) -> bool:
        selection = self.session.panel.selection
        self._printed &= selection.print_structure
        is_speaker = rank_and_world_size()[0] in (selection.ranks or (0,))
        return selection.print_structure and is_speaker and not self._printed

    def arrange(self, sites: Sequence[Site]) -> None:
        self._sites, self._seen = sites, {}
        for site in sites:
            site.watch(after=self._left, always=True)

    @guarded(PART)
    def _left(self, call: Call) -> None:
        shapes = (_shapes((*call.args, *call.kwargs.values())), _shapes(call.output))
        self._seen[call.site] = (*self._seen.get(call.site, shapes)[:2], call.cycle + 1)

    @guarded(PART)
    def end_step(self) -> bool:
        """Prints once it has been on for a step. True if it did."""
        if not self._sites:
            return False
        modules = [("module", "class", "site", "calls", "in", "out"), *map(self._module_row, self._sites)]
        lines = [
            *_aligned(modules),
            "",
            *_aligned([("parameter", "shape", "shard"), *self._parameter_rows()]),
        ]
        notices.say(f"the structure on rank {rank_and_world_size()[0]}:\n" + "\n".join(lines))
        self._printed = True
        return True

    def _module_row(self, site: Site) -> tuple[str, ...]:
        inputs, outputs, calls = self._seen.get(site, ("", "", 0))
        stack, depth, part = site.position
        roles = {
            Role.BLOCK: f"block {depth} of {stack}" if stack else "child",
            Role.PART: part,
            Role.ROOT: "model",
        }
        routes = f"{site.mixture.size} experts" if site.mixture else ""
        role = ", ".join(filter(None, [roles.get(site.role), routes]))
        return site.name, site.class_name, role, str(calls or ""), inputs, outputs

    def _parameter_rows(self) -> Iterator[tuple[str, ...]]:
        registry = self.session.registry
        trained = {held: "" for trainee, _ in registry.live() for held in trainee.holdings}
        for held, state in (trained | dict.fromkeys(registry.frozen(), " frozen")).items():
            shard = f"{held.shard} of {held.shards}" if held.shards > 1 else ""
            yield held.name, _shapes(held.cut(held.tensor)) + state, shard


def _shapes(value: object) -> str:
    return ", ".join(map(_shape, tensors_in(value)))


def _shape(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{'[nested]' if tensor.is_nested else list(tensor.shape)}"


def _aligned(rows: Sequence[tuple[str, ...]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
