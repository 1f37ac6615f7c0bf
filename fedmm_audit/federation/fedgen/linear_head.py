"""The output layer that FedGen generates features for."""

import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit.errors import InputError
from fedmm_audit.federation.sharing import Head
from fedmm_audit.target.audit_target import AuditTarget


class LinearHead(Head):
    """A missing bias, and the first class of a binary head, read as zeros."""

    def __init__(self, model: AuditTarget) -> None:
        if model.schema.multi_label or not model.output_spec:
            raise InputError(
                "train.optimizer=fedgen generates features for one class at a time. It needs data "
                "that are not multi-label, and a model whose logits come from a trained nn.Linear."
            )
        super().__init__(model)
        self.affine, self.class_count = model.output_spec.affine, len(model.schema.classes)
        self.row_count, self.width = self.layout.shapes[self.affine.weight]

    def split_affine(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """The weight as (..., classes, width), and the bias."""
        tensors, padding = self.layout.split(head), (self.class_count - self.row_count, 0)
        weight = tensors[self.affine.weight]
        bias = tensors[self.affine.bias] if self.affine.bias else torch.zeros_like(weight[..., 0])
        return functional.pad(weight, (0, 0, *padding)), functional.pad(bias, padding)

    def join_affine(self, weight: Tensor, bias: Tensor) -> Tensor:
        tensors = {
            self.affine.weight: weight[..., -self.row_count :, :].flatten(-2),
            self.affine.bias: bias[..., -self.row_count :],
        }
        return torch.cat([tensors[name] for name in self.layout.shapes], dim=-1)
