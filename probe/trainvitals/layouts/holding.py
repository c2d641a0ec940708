"""What one rank holds of one named parameter."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from trainvitals.protocol.frames import NO_STAGE, Entry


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

    def split(self, index: int, count: int) -> None:
        """Says that what it held so far is only one of `count` pieces."""
        self.shard += self.shards * index
        self.shards *= count

    def entry(self, signal: str) -> Entry:
        return Entry(
            signal, self.name, stage=self.stage, shard=self.shard, shards=self.shards, layer=self.layer
        )

    def cut(self, like_tensor: Tensor) -> Tensor:
        """This parameter's elements within anything laid out like `tensor`."""
        return like_tensor if self.span is None else like_tensor.detach().view(-1)[slice(*self.span)]

    def current_gradient(self) -> Tensor | None:
        if self.gradient is not None:
            return self.gradient()
        gradient = self.tensor.grad
        return gradient if gradient is None or self.span is None else self.cut(gradient)
