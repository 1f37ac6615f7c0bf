"""Inferring the task from the labels, the module's output and the loss."""

from dataclasses import replace

import numpy as np
from torch import nn

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.records import REGRESSION_CLASSES, REGRESSION_METRIC
from fedmm_audit.errors import InputError
from fedmm_audit.objects.items import Item, stack_arrays

_MAX_CLASSES = 100_000
_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def assign_labels(
    corpus: Corpus, items: list[Item], output_width: int | None, loss_function: object
) -> Corpus:
    """`output_width` is None for a shipped architecture, which is built to fit the labels."""
    labels = stack_arrays([item.label for item in items], items, "the label")
    labels = labels.reshape(len(items), -1)
    is_binary = np.isin(labels, (0, 1)).all()
    if labels.shape[1] > 1:
        if not is_binary or output_width not in (None, labels.shape[1]):
            raise InputError(
                f"A label of {labels.shape[1]} values must hold a 0 or 1 for each of the module's "
                "outputs. Soft labels, several regression targets and a label for each token are "
                "not supported."
            )
        is_one_hot = (labels.sum(1) == 1).all() and not isinstance(
            loss_function, nn.BCEWithLogitsLoss
        )
        return replace(
            corpus,
            labels=[tuple(map(str, np.flatnonzero(row))) for row in labels],
            classes=tuple(map(str, range(labels.shape[1]))),
            multi_label=not is_one_hot,
            is_fully_labelled=True,
            metric="accuracy" if is_one_hot else "macro_f1",
        )
    values = labels[:, 0]
    is_continuous = values.dtype.kind == "f" and not is_binary
    if output_width in (None, 1) and (
        is_continuous or isinstance(loss_function, _REGRESSION_LOSSES)
    ):
        targets = [(repr(float(value)),) for value in values]
        return replace(corpus, labels=targets, classes=REGRESSION_CLASSES, metric=REGRESSION_METRIC)
    class_count = max(2, output_width or min(int(values.max()) + 1, _MAX_CLASSES))
    if not (is_valid := np.isin(values, np.arange(class_count))).all():
        raise InputError(
            f"{items[is_valid.argmin()].location}: the label must be a class index from 0 to "
            f"{class_count - 1}. Regression needs float labels and a module with one output."
        )
    names = [(str(int(value)),) for value in values]
    return replace(corpus, labels=names, classes=tuple(map(str, range(class_count))))
