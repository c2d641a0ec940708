"""A comparison in words, for the terminal and the page."""

from trainvitals_daemon.judging.compare import Comparison

LEVELS = {
    **dict.fromkeys(("same", "pass"), "healthy"),
    **dict.fromkeys(("different", "fail"), "critical"),
    **dict.fromkeys(("cannot be judged", "no data"), "unknown"),
}
_MOST_FOLLOWING = 5


def facts(comparison: Comparison) -> list[tuple[str, str]]:
    tolerance = f"{comparison.preset.value}: relative {comparison.rtol:g}, absolute {comparison.atol:g}"
    pairs = [("A", comparison.a), ("B", comparison.b), ("Tolerance", tolerance)]
    pairs += [("Steps", "{} to {}".format(*comparison.steps))] if comparison.steps else []
    for label, counts in (
        ("Compared", comparison.compared),
        ("In that step", comparison.departures_by_stage),
    ):
        pairs += [(label, ", ".join(f"{kind} {count:,}" for kind, count in counts.items()))] if counts else []
    pairs += (("Then", str(departure)) for departure in comparison.following[:_MOST_FOLLOWING])
    return pairs + [("Note", note) for note in comparison.notes]
