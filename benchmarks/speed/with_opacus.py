"""DP-SGD by Opacus, inside the plain loop."""

import warnings

import numpy as np
from opacus.grad_sample import wrap_model
from opacus.layers import DPGRU
from opacus.optimizers import get_optimizer_class
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from plain import PlainClassifier
from tasks import Training, Workload
from torch import nn
from with_pytorch import build_client_optimizer, build_federated_loop

warnings.filterwarnings("ignore", "Full backward hook is firing")


def build_training(task: Training, mode: str, channels_last: bool, onednn: bool) -> Workload:
    """`PrivacyEngine.make_private` joins the same parts, but draws batches of its own."""
    model, clip = PlainClassifier(task, channels_last, DPGRU), task.privacy["clip"]
    ghost = {"max_grad_norm": clip} if mode == "ghost" else {}
    private = wrap_model(model, mode, **ghost)
    optimizer = get_optimizer_class("flat", distributed=False, grad_sample_mode=mode)(
        build_client_optimizer(task, "fused", model.parameters(), task.train["lr"]),
        noise_multiplier=task.privacy["noise_multiplier"],
        max_grad_norm=clip,
        expected_batch_size=task.privacy["expected_batch"],
    )
    criterion = nn.CrossEntropyLoss()
    if ghost:
        criterion = DPLossFastGradientClipping(private, optimizer, criterion)

    def train_step(rows: np.ndarray) -> None:
        labels, *inputs = model.build_batch(rows)
        optimizer.zero_grad(set_to_none=True)
        criterion(private(*inputs), labels).backward()
        optimizer.step()

    return build_federated_loop(task, model, optimizer, train_step, onednn, "fused")
