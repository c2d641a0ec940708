"""What `compare` finds, and the order in which a step would have produced it."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from trainvitals_daemon.analysis.wording import figure

INPUTS = "inputs"
# Signals of `tensors` and columns of `steps`, among the stages of `evidence`.
ORDER = (
    *(INPUTS, "weight_before", "master_before", "activation", "loss", "activation_grad"),
    *("grad_before_clip", "grad", "grad_norm", "grad_after_clip", "lr"),
    *("master_after", "update", "weight_after", "param", "state"),
)


class Departure(Struct):
    step: int
    stage: str
    name: str | None
    detail: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.stage}{f', {self.name}' if self.name else ''}: {self.detail}"

    def place(self) -> tuple[int, int]:
        return self.step, ORDER.index(self.stage.partition("/")[0])


@dataclass
class Findings:
    departures: list[Departure] = field(default_factory=list)
    # How many pairs of each kind.
    compared: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None


def against(what: str, a: float, b: float) -> str:
    """With all digits where the usual few would look alike."""
    shown = (figure(a), figure(b)) if figure(a) != figure(b) else (repr(float(a)), repr(float(b)))
    return f"{what} {shown[0]} in A, {shown[1]} in B"
