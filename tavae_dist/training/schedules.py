"""Schedules: loss weights, temperatures and learning rate factors as functions of the step."""


def compute_cyclical_weight(
    step: int, step_count: int, cycle_count: int, ramp_fraction: float
) -> float:
    """Return the cyclical annealing weight of Fu et al. (2019), or 1 if `cycle_count` is 0.

    The weight rises linearly from 0 to 1 over the first `ramp_fraction` of each cycle, and stays
    at 1 until the cycle ends.
    """
    if cycle_count == 0:
        return 1.0
    cycle_fraction = (step * cycle_count % step_count) / step_count
    return min(1.0, cycle_fraction / ramp_fraction)


def is_at_full_weight(
    completed_step_count: int, step_count: int, cycle_count: int, ramp_fraction: float
) -> bool:
    """Return whether step `completed_step_count - 1` has weight 1 or is the last of its cycle."""
    weight = compute_cyclical_weight(
        completed_step_count - 1, step_count, cycle_count, ramp_fraction
    )
    next_weight = compute_cyclical_weight(
        completed_step_count, step_count, cycle_count, ramp_fraction
    )
    return weight == 1 or next_weight < weight


def compute_exponential_growth(step: int, step_count: int, final_value: float) -> float:
    """Return RelGAN's inverse temperature: 1 at step 0, and `final_value` at `step_count`."""
    return float(final_value ** (step / step_count))


def compute_linear_decay(step: int, step_count: int, decay_fraction: float) -> float:
    """Return 1, decaying linearly to 0 over the last `decay_fraction` of `step_count` steps."""
    if not decay_fraction:
        return 1.0
    return min(1.0, (step_count - step) / (step_count * decay_fraction))
