"""What an observer of the broadcasts can tell of the transcripts that clients train on."""

from dataclasses import dataclass

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Records
from fedmm_audit.federation.relabelling import relabel
from fedmm_audit.protocols import Observation
from fedmm_audit.target.audit_target import AuditTarget


@dataclass
class Labeller:
    """Call it with each round in turn. MOCA's teacher is a broadcast model, so the observer finds
    the same hypotheses for a candidate as its client would, though not the same draws."""

    model: AuditTarget
    records: Records
    train: TrainSettings
    relabelled: bool = False

    def __call__(self, observation: Observation) -> Records:
        moca = self.train.moca
        if (
            moca
            and not self.relabelled
            and observation.round > moca.relabels_after(self.train.rounds)
        ):
            self.records = relabel(
                self.model, observation.weights, self.records, moca, None
            ).records
            self.relabelled = True
        return self.records
