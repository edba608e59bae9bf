"""How many decimals an evaluation's figures need."""

import math

from ...reward_model.metrics.statistics import Figures


def form_of(found: Figures, cumulant: str) -> str:
    """Two decimals, or as many as show its widest interval: a classifier's scores may all be near zero."""
    values = filter(None, (candidate["values"].get(cumulant) for candidate in found["candidates"]))
    widths = [
        value["high"] - value["low"]
        for value in values
        if not math.isclose(value["low"], value["high"], rel_tol=1e-5, abs_tol=1e-9)  # more than rounding
    ]
    return f".{max(math.ceil(0.5 - math.log10(max(widths, default=1))), 2)}f"
