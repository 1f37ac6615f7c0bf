"""The task that a schema describes."""

from torch import nn

from fedmm_audit.data.records import Schema
from fedmm_audit.tasks.classification import Classification, MultiLabelClassification
from fedmm_audit.tasks.ctc import CtcTask
from fedmm_audit.tasks.regression import Regression
from fedmm_audit.tasks.task import Task


def build_task(schema: Schema, module: nn.Module | None = None) -> Task:
    if schema.is_speech:
        return CtcTask(schema, getattr(module, "count_frames", None))
    if schema.is_regression:
        return Regression(schema)
    return (MultiLabelClassification if schema.multi_label else Classification)(schema)
