"""The matrix product of attacks and aggregation rules."""

import numpy as np
import torch
from torch import Tensor


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` outside autograd.

    On an AMD CPU, PyTorch takes 4 to 13 times as long for the batched matrix-vector products of
    L-BFGS, and 3 times for the outer products of one-record clients. Large matrices are on par.
    """
    if left.shape[-1] == 1:
        return left * right
    if not left.is_cpu:
        return left @ right
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.matmul(left.detach().numpy(), right.detach().numpy()))
