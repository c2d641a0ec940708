"""The signals that a probe can take."""

from typing import NamedTuple

EVERY_STEP, EACH_INTERVAL = "every step", "each interval"


class Signal(NamedTuple):
    help: str
    when: str
    default: bool = True
    # Read within the model's own modules, which torch.compile may have turned into a graph.
    inside: bool = False
    # The whole job's figures need it from every rank on every step, so no selection narrows it.
    everywhere: bool = False


SIGNALS = {
    "grad": Signal(
        "Each parameter's gradient, at the same point as `grad_norm`.", EVERY_STEP, everywhere=True
    ),
    "activation": Signal(
        "A module's output (its first floating-point tensor), and every `tap`.",
        "blocks, `targets` and taps every step; attention and feed-forward parts each interval",
        inside=True,
    ),
    "activation_grad": Signal(
        "The gradient at the output of each block or target, unscaled, as each rank computed it.",
        EVERY_STEP,
        inside=True,
    ),
    "experts": Signal("Tokens per expert, for each layer and cycle.", EVERY_STEP, inside=True),
    "inputs": Signal("A hash of each rank's batch.", EVERY_STEP, everywhere=True),
    "timing": Signal("Each rank's time in each phase, and its peak memory.", EVERY_STEP, everywhere=True),
    "residual": Signal("The residual stream after each part of a block.", EACH_INTERVAL, inside=True),
    "collapse": Signal("How alike the residual stream's tokens are.", EACH_INTERVAL, inside=True),
    "param": Signal("Weights after the step, frozen ones too, and checksums of replicas.", EACH_INTERVAL),
    "exp_avg": Signal(
        "Adam's first moment. Also turns on the state of other optimizers, each under its own key.",
        EACH_INTERVAL,
    ),
    "exp_avg_sq": Signal("Adam's second moment.", EACH_INTERVAL),
    "update": Signal("The change that the optimizer made to each parameter.", EACH_INTERVAL),
    "scalars": Signal("The values of tiny learnable parameters.", EACH_INTERVAL),
    "activation_input": Signal(
        "The input of each module whose output `activation` reads.", "as `activation`", False, inside=True
    ),
    "grad_local": Signal("Each rank's gradient before reduction, in a table of its own.", EVERY_STEP, False),
    "direction": Signal("Where gradient and momentum agree in sign.", EACH_INTERVAL, False),
    "histograms": Signal("Elements per fixed bin, as the setting `histograms` asks.", EACH_INTERVAL, False),
    "attention": Signal("The largest attention logit, and entropy.", EACH_INTERVAL, False, inside=True),
    "spectrum": Signal("A weight matrix's largest singular value, and stable rank.", EACH_INTERVAL, False),
    "collectives": Signal("Buffers before and after `torch.distributed` calls.", EACH_INTERVAL, False),
    "evidence": Signal(
        "Exact digests of parameters and inputs. It waits for the device.", "`evidence_steps`", False
    ),
    "audit": Signal("Each operator, run again in float64. It waits for the device.", "`audit_steps`", False),
}
# They slow a step many times over, so `all` leaves them out.
ON_CHOSEN_STEPS = ("evidence", "audit")
DEFAULT_SIGNALS = tuple(name for name, signal in SIGNALS.items() if signal.default)

ADAM_QUOTIENTS = ("adam_update", "adam_ratio")
# The signals that describe a tensor's elements.
TENSOR_SIGNALS = (
    *("grad", "grad_local", "activation", "activation_input", "activation_grad", "residual"),
    *("param", "exp_avg", "exp_avg_sq", "update"),
)
HISTOGRAM_SOURCES = (*TENSOR_SIGNALS, *ADAM_QUOTIENTS)
# In a manifest, a histogram's signal is this and then its source.
HISTOGRAM_PREFIX = "histogram_"
