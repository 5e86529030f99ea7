"""Validation of the API's numeric arguments."""

import math
from numbers import Integral

from tavae_dist.errors import InputError


def validate_integer(name: str, value: int, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int, or raise `InputError` if it is not an integer within the bounds."""
    if not (isinstance(value, Integral) and minimum <= value <= maximum):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def validate_number(name: str, value: float, minimum: int, maximum: int) -> float:
    """Return `value` as a float, or raise `InputError` if it is not a number within the bounds."""
    if not (hasattr(value, "__float__") and minimum <= value <= maximum):
        raise InputError(f"{name} must be from {minimum} to {maximum}, not {value!r}.")
    return float(value)
