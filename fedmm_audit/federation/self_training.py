"""The round for speech, where clips may be unlabelled. MOCA is train, relabel, train.

Both training phases share one run and one ledger, so one epsilon covers both. The teacher is the
broadcast model, so relabelling is post-processing and spends no privacy budget.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.data.records import Records
from fedmm_audit.data.transcripts import is_transcribed
from fedmm_audit.federation.local import Minibatches
from fedmm_audit.federation.relabelling import PseudoLabels, relabel
from fedmm_audit.federation.round import Federation, Outcome
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import Assignment, LocalProcedure
from fedmm_audit.streams import derive_rng

TEACHER = (-1, "teacher")
"""The state key of the teacher's weights."""


@dataclass(frozen=True)
class Curriculum:
    """Ordinary training on the clips that have a transcript, from easy to hard if that is known."""

    plain: Minibatches
    difficulty: np.ndarray | None

    def batches(self, rows: np.ndarray, randomness: np.random.Generator) -> list[np.ndarray]:
        rows = rows[is_transcribed(self.plain.records.labels)[rows]]
        batches = self.plain.batches(rows, randomness)
        if self.difficulty is None or not len(rows):
            return batches
        # Each epoch is sorted by itself. Clips that tie stay in their shuffled order.
        shuffled = np.concatenate(batches)
        ordered = shuffled[
            np.lexsort((self.difficulty[shuffled], np.arange(len(shuffled)) // len(rows)))
        ]
        return np.split(ordered, np.cumsum([len(batch) for batch in batches])[:-1])

    def gradient(self, assignments: list[Assignment], step: int, weights: Tensor) -> Tensor:
        return self.plain.gradient(assignments, step, weights)


@dataclass(frozen=True)
class SelfTraining(Federation):
    pseudo_label_cache: list[tuple[Records, int, Tensor, PseudoLabels]] = field(
        default_factory=list
    )
    """The last pseudo-labels, preceded by their inputs. Copies of the federation share it."""

    def run_round(
        self, state: State, cohort: Cohort, forged: Mapping[int, Tensor] | None = None
    ) -> Outcome:
        pseudo_labels, moca = PseudoLabels(self.records), self.settings.moca
        if moca and state.round > moca.relabels_after(self.settings.rounds):
            if TEACHER not in state.clients:
                state = replace(
                    state, clients=state.clients | {TEACHER: {"weights": state.weights}}
                )
            pseudo_labels = self._get_pseudo_labels(state.clients[TEACHER]["weights"])
        pipeline = replace(self.pipeline, procedure=self._build_procedure(pseudo_labels))
        relabelled = replace(self, records=pseudo_labels.records, pipeline=pipeline)
        return Federation.run_round(relabelled, state, cohort, forged)

    def _get_pseudo_labels(self, teacher: Tensor) -> PseudoLabels:
        assert self.settings.moca
        for records, seed, weights, pseudo_labels in self.pseudo_label_cache:
            if records is self.records and seed == self.seed and torch.equal(weights, teacher):
                return pseudo_labels
        randomness = derive_rng(self.seed, "hypotheses")
        pseudo_labels = relabel(self.model, teacher, self.records, self.settings.moca, randomness)
        self.pseudo_label_cache[:] = [(self.records, self.seed, teacher, pseudo_labels)]
        return pseudo_labels

    def _build_procedure(self, pseudo_labels: PseudoLabels) -> LocalProcedure:
        procedure = replace(self.pipeline.procedure, records=pseudo_labels.records)  # type: ignore[type-var]
        if isinstance(procedure, Minibatches):
            return Curriculum(procedure, pseudo_labels.difficulty)
        # DP-SGD samples from all of a client's clips, and one without a transcript adds nothing.
        assert pseudo_labels.difficulty is None, "a curriculum would void DP-SGD's epsilon"
        return procedure
