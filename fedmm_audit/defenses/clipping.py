"""L2 norm clipping, which preserves the update's direction."""

from dataclasses import replace

from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import ClippingSettings
from fedmm_audit.federation.local import clip_rows
from fedmm_audit.protocols import Context, Evidence, Upload


class Clipping(ClippingSettings, Defense):
    def client_update(self, update: Tensor, context: Context) -> Tensor:
        return clip_rows(update, self.clip)

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        return replace(evidence, rescaled=True)
