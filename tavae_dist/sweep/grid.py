"""Grid values of a search dimension, and rounding of sampled values."""

from typing import Any

import numpy as np

from tavae_dist.storage.records import SearchDimension


def list_grid_values(dimension: SearchDimension) -> list[Any]:
    """Return the choices of `dimension`, or its evenly spaced values, rounded and deduplicated."""
    if "choices" in dimension:
        return dimension["choices"]
    space_values: Any = np.geomspace if dimension["log"] else np.linspace
    values = space_values(dimension["low"], dimension["high"], dimension["points"])
    return list(dict.fromkeys(round_sampled_value(value, dimension) for value in values))


def round_sampled_value(value: Any, dimension: SearchDimension) -> Any:
    """Round `value` so that it is easy to read and type, and keep it within `dimension`.

    A float keeps 3 significant digits, and more in a narrow range, so that the resolution stays
    near 1/1000 of the range.
    """
    if "choices" in dimension:
        return value
    if dimension["whole"]:
        return round(value)
    low, high = dimension["low"], dimension["high"]
    digit_count = 3 + max(0, int(np.log10(high / (high - low)) + 0.5))
    return min(high, max(low, float(f"{value:.{digit_count}g}")))
