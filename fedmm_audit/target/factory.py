"""From a model's settings to its `AuditTarget`."""

from functools import lru_cache, partial

import torch

from fedmm_audit import devices
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.models import define_model
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tasks.factory import build_task
from fedmm_audit.tracing.inputs import bind_token_ids
from fedmm_audit.weight_files import load_checkpoint


def build_target(schema: Schema, settings: ModelSettings, seed: int = 0) -> AuditTarget:
    target = _create_target(schema, settings, seed)
    if target.function.definition.has_fixed_structure:
        target.prototype = _get_prototype(schema, settings, devices.current())
    return target


@lru_cache(maxsize=2)
def _get_prototype(schema: Schema, settings: ModelSettings, device: torch.device) -> AuditTarget:
    """Tracing and verifying a model again would take as long as a small job."""
    return _create_target(schema, settings, 0)


def _create_target(schema: Schema, settings: ModelSettings, seed: int) -> AuditTarget:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        definition = bind_token_ids(define_model(schema, settings), schema)
        load = partial(load_checkpoint, settings.checkpoint) if settings.checkpoint else None
        task = build_task(schema, definition.module)
        return AuditTarget(definition, task, load, settings.buffers == "upload")
