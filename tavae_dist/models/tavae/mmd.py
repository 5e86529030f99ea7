"""The maximum mean discrepancy (eq. 17, with the factor 2 that its cross term lacks)."""

import torch
from torch import Tensor

from tavae_dist.nn.fusion import fusible


@fusible
def compute_mmd(x: Tensor, y: Tensor, bandwidth: float) -> Tensor:
    """Return the unbiased estimate of the squared MMD under a Gaussian kernel, a scalar.

    `x` and `y` are (batch_size, topic_count). The biased estimate would exceed it by up to about
    2 / batch_size, which at lambda_info = 500 would reward mapping all sentences to one point.
    `x[i]` and `y[i]` depend on the same z_s, so the cross term omits its diagonal too.
    """
    batch_size = len(x)
    points = torch.cat([x, y])
    half_squared_norms = points.square().sum(1) / 2
    # -|a - b|^2 / 2 for each pair of points
    exponents = points @ points.T - half_squared_norms - half_squared_norms[:, None]
    kernel = (exponents / bandwidth**2).exp()
    # Sum the blocks [[xx, xy], [yx, yy]] with the signs [[+, -], [-, +]], without their diagonals.
    point_indices = torch.arange(2 * batch_size, device=x.device)
    signs = torch.where(point_indices < batch_size, 1, -1)
    row_indices = point_indices % batch_size
    weights = signs[:, None] * signs * (row_indices[:, None] != row_indices)
    return (kernel * weights).sum() / (batch_size * (batch_size - 1))
