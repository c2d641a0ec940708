"""The `residual` signal: finds the residual stream after each part, which `collapse` samples too.

After a block's last part it is the block's output. After an earlier one it is what enters the next
norm or, where norms come after the addition, the next member.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Scaled
from trainvitals.cycle.passes import Call
from trainvitals.layouts import dtensor
from trainvitals.signals.collapse import Collapse
from trainvitals.signals.collector import Collector
from trainvitals.signals.nested import first_float, float_inputs
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

SIGNAL = "residual"
_HIDDEN = (
    "blocks of class {} normalise without a module, which hides the residual stream after attention. "
    "trainvitals.tap can record it."
)
_TWO_STREAMS = (
    "blocks of class {} return two streams, of which neither is known to be the residual one. "
    "trainvitals.tap can record it."
)


@dataclass(slots=True)
class _Passage:
    """One call of a block, so far."""

    call: Call
    # The block's inputs, as they were when it began.
    inputs: set[tuple[int, int]]
    # Whether the latest attention was given one of those as it was.
    is_fed_raw: bool = False
    # None until the first attention has returned.
    normalises_first: bool | None = None
    # The attention that has returned, and the shape of its output.
    after: tuple[Site, tuple[int, ...]] | None = None
    latest_norm: Call | None = None


class Residual(Collector):
    signals = (SIGNAL, "collapse")

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._collapse = Collapse(session)

    def arrange(self, sites: Sequence[Site]) -> None:
        for block in (site for site in sites if site.role is Role.BLOCK and site.position.stack):
            ending = [part for part in block.parts if not part.attends] or block.parts or [block]
            inner = [part for part in block.parts if part.attends and part is not ending[-1]]
            block.watch(self._block_entered if inner else None, partial(self._block_left, ending[-1]))
            for site in (*block.norms, *block.members) if inner else ():
                entered = self._norm_entered if site in block.norms else self._member_entered
                site.watch(partial(entered, block), partial(self._attended, block) if site in inner else None)

    @guarded(SIGNAL)
    def _block_entered(self, call: Call) -> None:
        call.visit.kept[call.site] = _Passage(call, set(map(_contents, float_inputs(call.args, call.kwargs))))

    @guarded(SIGNAL)
    def _norm_entered(self, block: Site, call: Call) -> None:
        if passage := call.visit.kept.get(block):
            passage.latest_norm = call

    @guarded(SIGNAL)
    def _attended(self, block: Site, call: Call) -> None:
        passage, output = call.visit.kept.get(block), first_float(call.output)
        if passage is None or output is None:
            return
        if passage.normalises_first is None:
            streams = _shaped(call, output.shape)
            passage.is_fed_raw = bool(streams) and _contents(streams[0]) in passage.inputs
            passage.normalises_first = passage.latest_norm is not None and not passage.is_fed_raw
        passage.after, passage.latest_norm = (call.site, output.shape), None

    @guarded(SIGNAL)
    def _member_entered(self, block: Site, call: Call) -> None:
        passage = call.visit.kept.get(block)
        if passage is None or passage.after is None:
            return
        (part, shape), norm = passage.after, passage.latest_norm
        passage.after = None
        if passage.normalises_first:
            # A norm that is given two streams adds them itself.
            streams = _shaped(norm, shape) if norm else []
        elif passage.is_fed_raw or norm:
            streams = _shaped(call, shape)[:1]
        else:
            notices.note(_HIDDEN.format(block.class_name))
            return
        # Where attention and feed-forward run side by side, there is no stream between them.
        if len(streams) == 1 and _contents(streams[0]) not in passage.inputs:
            self._found(part, passage.call, streams[0])

    @guarded(SIGNAL)
    def _block_left(self, ending: Site, call: Call) -> None:
        call.visit.kept.pop(call.site, None)
        if (output := first_float(call.output)) is None:
            return
        # A block that fuses the addition into the next norm returns its branch beside the old stream.
        beside = call.output if isinstance(call.output, tuple | list) else ()
        if any(isinstance(it, Tensor) and it is not output and _is_like(it, output) for it in beside):
            notices.note(_TWO_STREAMS.format(call.site.class_name))
        else:
            self._found(ending, call, output, call.record)

    def _found(self, part: Site, block_call: Call, stream: Tensor, known: Scaled | None = None) -> None:
        if private.is_transformed(stream):
            return
        visit, cycle, signals = block_call.visit, block_call.cycle, self.session.panel.signals
        if SIGNAL in signals:
            visit.measurements.append(self.measure(SIGNAL, part, cycle, stream, known=known))
        # A convolution's last dimension holds no token's features.
        if "collapse" in signals and (block_call.site.is_layer or stream.dim() <= 3):
            self._collapse.sample(part, visit, cycle, stream)


def _is_like(tensor: Tensor, stream: Tensor) -> bool:
    return tensor.is_floating_point() and not stream.is_nested and tensor.shape == stream.shape


def _shaped(call: Call, shape: tuple[int, ...]) -> list[Tensor]:
    """The inputs that can be the stream. A mixture of experts may be given it as a flat list of tokens."""
    size = (math.prod(shape), shape[-1:])
    return [it for it in float_inputs(call.args, call.kwargs) if (it.numel(), it.shape[-1:]) == size]


def _contents(tensor: Tensor) -> tuple[int, int]:
    local = dtensor.local(tensor)
    is_plain = type(local) in dtensor.PLAIN_TYPES and local.layout is torch.strided
    opaque = not is_plain or local.is_inference() or private.is_transformed(local)
    return (id(local), -1) if opaque else private.contents(local)
