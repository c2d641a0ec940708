"""What one rank holds of one named parameter."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from trainvitals.kernels.summarise import real_values
from trainvitals.layouts import dtensor
from trainvitals.protocol.frames import NO_CYCLE, NO_STAGE, Entry, Position


@dataclass(slots=True, eq=False)
class Holding:
    name: str
    # The tensor that an optimizer would be given, and under which it keeps its state.
    tensor: Tensor
    # Of the whole parameter.
    elements: int
    layer: str = ""
    stage: int = NO_STAGE
    shard: int = 0
    shards: int = 1
    # Its elements within `tensor`, where that is a flat buffer of many parameters.
    span: tuple[int, int] | None = None
    # Where a framework keeps the gradient of these elements, if not in `tensor.grad`.
    gradient: Callable[[], Tensor | None] | None = None
    # Whether backward itself reduces its gradient over ranks.
    reduced: bool = False
    # This rank reports nothing of it: another rank speaks for it, or its elements cannot be located.
    silent: bool = False
    position: Position = field(default_factory=Position)
    # The weight or bias of a norm or a linear layer, as opposed to a gate or a scale.
    is_ordinary: bool = False
    # Whether its shards, laid end to end, are the parameter's elements in order.
    in_order: bool = True
    # Of the whole parameter.
    shape: tuple[int, ...] = ()
    # Where `tensor` is a master copy: what the model itself holds.
    model: "Holding | None" = None

    def split(self, index: int, count: int) -> None:
        """Says that what it held so far is only one of `count` pieces."""
        self.in_order &= self.shards == 1 or count == 1
        self.shard += self.shards * index
        self.shards *= count

    def enlarge(self, count: int, dimension: int | None) -> None:
        """Says that the whole is `count` times what it was taken for, along that dimension if it is known."""
        self.elements *= count
        if dimension is None and len(self.shape) > 1:
            self.shape, self.in_order = (self.elements,), self.in_order and count == 1
        else:
            self.shape = tuple(
                side * count if at == (dimension or 0) else side for at, side in enumerate(self.shape)
            )
            self.in_order &= not dimension or count == 1

    def entry(self, signal: str) -> Entry:
        where = (self.stage, self.shard, self.shards, False, self.layer, self.position)
        return Entry(signal, self.name, NO_CYCLE, *where)

    def cut(self, like_tensor: Tensor) -> Tensor:
        """This parameter's elements within anything laid out like `tensor`."""
        return like_tensor if self.span is None else like_tensor.detach().view(-1)[slice(*self.span)]

    def values_of(self, like_tensor: object) -> Tensor | None:
        """The same as a plain tensor, or None if it is laid out otherwise or cannot be read."""
        if self.silent or not isinstance(like_tensor, Tensor) or like_tensor.shape != self.tensor.shape:
            return None
        if dtensor.placements(like_tensor) != dtensor.placements(self.tensor):
            return None
        return real_values(self.cut(like_tensor))

    def current_gradient(self) -> Tensor | None:
        if self.gradient is not None:
            return self.gradient()
        gradient = self.tensor.grad
        return gradient if gradient is None or self.span is None else self.cut(gradient)
