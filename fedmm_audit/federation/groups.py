"""Grouping of a cohort's clients for batched training."""

from torch import Tensor

from fedmm_audit.protocols import Assignment
from fedmm_audit.target.audit_target import GroupLimits


def group_clients(
    assignments: list[Assignment], received: list[Tensor], limits: GroupLimits
) -> list[list[int]]:
    """Return groups of cohort indices, each in descending order of step count."""
    widths = [max(1, *map(len, assignment.batches)) for assignment in assignments]
    groups: list[list[int]] = []
    for index in sorted(
        range(len(widths)), key=lambda i: (-len(assignments[i].batches), -widths[i])
    ):
        candidate = [*groups[-1], index] if groups else []
        rows = len(candidate) * max((widths[i] for i in candidate), default=0)
        if (
            candidate
            and received[candidate[0]] is received[index]
            and len(candidate) * len(received[index]) <= limits.weights
            and len(assignments[candidate[0]].batches) <= limits.steps
            and rows <= limits.rows
        ):
            groups[-1] = candidate
        else:
            groups.append([index])
    return groups
