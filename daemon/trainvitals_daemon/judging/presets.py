"""The tolerances that `compare` offers by name."""

from enum import StrEnum


class Preset(StrEnum):
    exact = "exact"
    same_layout = "same-layout"
    different_layout = "different-layout"


# For a model that computes in float32 or more, and in half precision.
RTOLS = {Preset.exact: (0, 0), Preset.same_layout: (1e-5, 1e-2), Preset.different_layout: (1e-3, 5e-2)}
