"""What the signals `evidence` and `audit` send. These name their own tensors, and need no manifest."""

from typing import Annotated, Literal, TypeAlias, get_args

from msgspec import Meta, Struct

MAX_KEPT_VALUES = 8192
Stage: TypeAlias = Literal[
    "weight_before",
    "master_before",
    "grad_before_clip",
    "grad_after_clip",
    "master_after",
    "weight_after",
    "state",
]
STAGES: tuple[Stage, ...] = get_args(Stage)

_Text: TypeAlias = Annotated[str, Meta(max_length=256)]
_Count: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 53)]
_Shape: TypeAlias = Annotated[list[_Count], Meta(max_length=64)]


class Watch(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An entry of the setting `watch`."""

    glob: _Text
    stages: Annotated[tuple[Stage, ...], Meta(max_length=len(STAGES))] = STAGES
    compare: Literal["close", "exact", "none"] = "close"
    replicas: bool = True
    required: bool = True


class Proof(Struct, array_like=True):
    """One rank's piece of a parameter at one stage."""

    name: _Text
    # One of STAGES, or state/KEY.
    stage: _Text
    pipeline_stage: int
    shard: _Count
    shards: _Count
    # Of the whole.
    shape: _Shape
    dtype: _Text
    layout: _Text
    count: _Count
    nonfinite: _Count
    # Over the finite elements.
    total: float
    squares: float
    low: float
    high: float
    sha256: Annotated[bytes, Meta(max_length=32)]
    # Its elements' places are `known`, or follow those of the shard before it, or cannot be told.
    places: Literal["known", "in order", "unknown"]
    digest: Annotated[bytes, Meta(min_length=8, max_length=8)]
    # For a small tensor: float64, and with known places each one's index as uint16.
    values: Annotated[bytes, Meta(max_length=8 * MAX_KEPT_VALUES)] = b""
    indices: Annotated[bytes, Meta(max_length=2 * MAX_KEPT_VALUES)] = b""


class Fed(Struct, array_like=True):
    """A digest for each sample of a micro-batch: of one field or, without a name, of all joined."""

    # Ranks of a pipeline stage that are fed the same samples, or pieces of them, share it.
    feeder: int
    micro_batch: _Count
    field: _Text
    rows: bytes
    half_precision: bool
    # Under context parallelism. A piece follows the `width` of each before it; a placed one has 0.
    piece: _Count = 0
    pieces: _Count = 1
    width: _Count = 0


class Deviation(Struct, array_like=True):
    """One output of one call of an operator."""

    passed: bool
    input_dtypes: Annotated[list[_Text], Meta(max_length=16)]
    dtype: _Text
    shape: _Shape
    max_abs_error: float
    max_abs_index: _Shape
    max_rel_error: float
    max_rel_index: _Shape
    error_balance: float
    # The largest error over what is allowed.
    excess: float
    block: _Text


class Audited(Struct, array_like=True):
    """An operator in one phase of a step."""

    phase: Literal["forward", "backward"]
    operator: _Text
    calls: _Count = 0
    failed: _Count = 0
    skipped: _Count = 0
    reason: _Text = ""
    worst: Annotated[list[Deviation], Meta(max_length=16)] = []


class Testimony(Struct, omit_defaults=True):
    proofs: Annotated[list[Proof], Meta(max_length=1 << 16)] = []
    fed: Annotated[list[Fed], Meta(max_length=1 << 16)] = []
    audited: Annotated[list[Audited], Meta(max_length=1 << 12)] = []

    def size(self) -> int:
        packed = sum(600 + len(it.values) + len(it.indices) for it in self.proofs)
        return packed + sum(200 + len(it.rows) for it in self.fed) + 2000 * len(self.audited)


def audit_verdict(calls: int, failed: int, skipped: int) -> Literal["pass", "fail", "skipped"]:
    return "fail" if failed else "pass" if calls > skipped else "skipped"
