"""The settings that belong to a job. A rank tells its daemon which ones are in force."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple, TypeAlias

from msgspec import Meta, Struct

from trainvitals.protocol.alerting import LAST_STEP, Rule, Silence
from trainvitals.protocol.catalogue.signals import ADAM_QUOTIENTS, DEFAULT_SIGNALS, ON_CHOSEN_STEPS, SIGNALS
from trainvitals.protocol.proofs import Watch

# In `signals` and `targets`, it stands for what is taken when nothing is said.
DEFAULT = "default"
# Here, and not with the limits of frames, so that reading the settings loads no NumPy.
MAX_RANKS = 1 << 17
MAX_BINS = 1024
_MAX_GLOBS = 256

Globs: TypeAlias = tuple[Annotated[str, Meta(max_length=256)], ...]
# The first and the last of each run of steps.
Steps: TypeAlias = tuple[tuple[Annotated[int, Meta(ge=0)], Annotated[int, Meta(le=LAST_STEP)]], ...]


class Bins(NamedTuple):
    signal: str
    low: float
    high: float
    bins: Annotated[int, Meta(ge=1, le=MAX_BINS)] = 30


def _about(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


def _globs(description: str) -> Meta:
    return Meta(description=description, max_length=_MAX_GLOBS)


class Selection(Struct, frozen=True, omit_defaults=True):
    interval: Annotated[
        int, _about("Periodic signals and per-tensor rows come on steps divisible by it.", ge=1, le=10**9)
    ] = 10
    signals: Annotated[
        tuple[str, ...],
        _about("A list, which may hold `default`; or `all`, or `none`.", max_length=_MAX_GLOBS),
    ] = DEFAULT_SIGNALS
    targets: Annotated[
        Globs, _globs("Globs of the modules that the activation signals read. `default` is blocks and parts.")
    ] = (DEFAULT,)
    parameters: Annotated[
        Globs, _globs("Globs of the parameters that signals other than `grad` and `grad_local` read.")
    ] = ("*",)
    ranks: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...],
        _about("The ranks that take signals, such as `0,4-7`. Empty is all.", max_length=1 << 17),
    ] = ()
    first_step: Annotated[int, _about("The first step that takes signals.", ge=0, le=LAST_STEP)] = 0
    last_step: Annotated[int, _about("The last step that takes signals; 0 is none.", ge=0, le=LAST_STEP)] = 0
    micro_batches: Annotated[bool, _about("Also give each micro-batch's activations a row.")] = False
    print_structure: Annotated[bool, _about("Print the modules, shapes and sites found, once.")] = False
    call_sites: Annotated[Globs, _globs("Globs of the `FILE:LINE` whose calls `collectives` reads.")] = ("*",)
    evidence_steps: Annotated[
        Steps, _globs("For `evidence`, such as `1-3,100`. Empty is each interval.")
    ] = ()
    audit_steps: Annotated[Steps, _globs("The same for `audit`.")] = ()
    watch: Annotated[tuple[Watch, ...], _globs("[What `evidence` covers](compare.md#the-watchlist).")] = ()
    zero_threshold: Annotated[
        float, _about("A magnitude up to this counts in `zeros`. It costs a second pass.", ge=0, le=1e30)
    ] = 0.0
    histograms: Annotated[
        tuple[Bins, ...],
        _about("For the signal `histograms`: a list of `SIGNAL:LOW:HIGH[:BINS]`.", max_length=_MAX_GLOBS),
    ] = tuple(Bins(name, -1.0, 1.0) for name in ADAM_QUOTIENTS)
    softplus: Annotated[Globs, _globs("Globs of the `scalars` to show after a softplus too.")] = ()
    sigmoid: Annotated[Globs, _globs("Globs of the `scalars` to show after a sigmoid too.")] = ()
    groups: Annotated[Globs, _globs("Globs of parameters, each pooled into a row of `groups`.")] = ()
    rules: Annotated[
        tuple[Rule, ...], _about("[Your own alerts](alerts.md#your-own-rules).", max_length=_MAX_GLOBS)
    ] = ()
    silence: Annotated[
        tuple[Silence, ...],
        _about(
            "A list of `KIND` or `KIND:FIRST-LAST` not to alert on. `all` is every kind.",
            max_length=_MAX_GLOBS,
        ),
    ] = ()

    def signals_of(self, rank: int, step: int) -> frozenset[str]:
        chosen = (not self.ranks or rank in self.ranks) and self.first_step <= step <= (
            self.last_step or step
        )
        names = (name for name in self.signals if chosen or SIGNALS[name].everywhere)
        return frozenset(name for name in names if name not in ON_CHOSEN_STEPS or self._has_step(name, step))

    def _has_step(self, signal: str, step: int) -> bool:
        spans: Steps = getattr(self, f"{signal}_steps")
        return any(first <= step <= last for first, last in spans) if spans else step % self.interval == 0


# What `trainvitals set` can change. The rest decide what a figure means, so a run keeps them.
LIVE_KEYS = (
    *("interval", "signals", "targets", "parameters", "ranks", "first_step", "last_step"),
    *("micro_batches", "print_structure", "call_sites", "evidence_steps", "audit_steps"),
)
# The daemon applies this one itself, so that it also holds while the job hangs.
SETTABLE_KEYS = (*LIVE_KEYS, "silence")


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def watch_of(selection: Selection, name: str) -> Watch | None:
    return next((watch for watch in selection.watch if fnmatchcase(name, watch.glob)), None)
