"""The transcript job: replay clients that train on one clip each, and score an attack."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fedmm_audit.attacks.inference.inputs import ProbeObservation, ShadowClips, UnusableUploadError
from fedmm_audit.attacks.inference.transcripts import Words, predict_baseline_words
from fedmm_audit.config.attack_interface import TranscriptAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.data.transcripts import LABELLED, UNLABELLED, decode_transcripts, is_transcribed
from fedmm_audit.errors import RunError
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.federation.defense_pipeline import DefensePipeline
from fedmm_audit.federation.local import Minibatches
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.self_training import TEACHER, SelfTraining
from fedmm_audit.federation.state import State
from fedmm_audit.limitations import Cause, encode_limitations, limit_if
from fedmm_audit.protocols import ProgressCallback, Upload
from fedmm_audit.runner.assemble import assemble, build_initial_model
from fedmm_audit.runner.plan import ATTACKERS_SEED, make_job, state_file
from fedmm_audit.runner.speech import ONE_CLIP, iter_transcript_slices
from fedmm_audit.scoring.samples import score_transcripts
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget

_MAX_WEIGHTS_PER_BATCH = 2**20


@make_job
def run_attack(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: TranscriptAttack,
    rounds: list[int],
    training_directory: Path,
) -> dict:
    model, samples = build_initial_model(setup, data, seed), []
    slices = list(iter_transcript_slices(setup, data, rounds))
    with assemble(setup, data, seed) as (federation, schedule):
        assert isinstance(federation, SelfTraining)
        # Of a fine-tuned model it reads the head alone, so its failure there proves nothing.
        limitations = limit_if(
            model.has_backbone, Cause.UNSUPPORTED_LAYER, "the fine-tuned encoder"
        )
        limitations += attack.check_defense_model(bool(setup.defense) or federation.hides_updates)
        limitations += limit_if(setup.train.uses_adam, Cause.ADAPTIVE_OPTIMIZER)
        senders = schedule.cohort_size if federation.hides_updates else 1
        for completed_count, (round_number, kind, modality) in enumerate(slices, 1):
            if (state_path := training_directory / state_file(round_number)).exists():
                probe = _Probe(
                    federation, State.load(state_path, round_number), data, kind, senders, attack
                )
                shared = {"seed": seed, "round": round_number, "victims": ONE_CLIP, "probe": True}
                shared |= {"modality": modality, "finite": True} | encode_limitations(limitations)
                with suppress(UnusableUploadError):
                    samples += [shared | row for row in probe.compute_samples(model)]
            report_progress(completed_count / len(slices))
    return {"samples": samples}


@dataclass(frozen=True)
class _Probe:
    """One round and one kind of clip. An upload is a row of `senders` clips, from as many
    clients; a sum is scored against the words of them all."""

    federation: SelfTraining
    state: State
    data: Dataset
    kind: str
    senders: int
    attack: TranscriptAttack

    def compute_samples(self, model: AuditTarget) -> list[dict]:
        """`model` is the attacker's copy."""
        rng = derive_rng(self.federation.seed, f"{self.kind} transcripts", self.state.round)
        truth = replace(self.data, edits=None).open().labels
        owners, clips = self._select_victims(is_transcribed(truth), rng)
        if not len(clips):
            return []
        shadow_federation, shadows, transcript_words = self._build_shadow_federation(rng)
        plain = DefensePipeline(
            Minibatches(
                shadow_federation.model, shadow_federation.records, shadow_federation.settings
            )
        )
        undefended = self._iter_uploads(replace(shadow_federation, pipeline=plain), shadows)
        observation = ProbeObservation(
            self.state.weights,
            range(0, clips.size, self.senders),
            self._iter_uploads(self.federation, clips),
            self._iter_uploads(shadow_federation, shadows),
        )
        public = self.data.aux[self._sample_cohorts(len(self.data.aux), rng)]
        knowledge = ShadowClips(model, transcript_words, undefended)
        guesses = list(map(frozenset, self.attack.run_attack(observation, knowledge, rng)))
        if len(guesses) != len(clips):
            raise RunError(f"{self.attack.name}: run_attack must return words for each upload.")
        baseline = predict_baseline_words(self._decode_words(truth, public))
        return list(score_transcripts(guesses, baseline, self._decode_words(truth, clips), owners))

    def _select_victims(
        self, scorable: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each upload's client and clips, of which the first is that client's."""
        is_eligible = scorable & (
            is_transcribed(self.federation.records.labels) == (self.kind == LABELLED)
        )
        client_rows = {
            client: rows[is_eligible[rows]]
            for client, rows in enumerate(self.data.clients)
            if is_eligible[rows].any() and client not in self.data.malicious
        }
        owners, clips = [], []
        for client in rng.permutation(list(client_rows))[: self.attack.max_victims].tolist():
            others = [other for other in client_rows if other != client] or [client]
            for row in rng.permutation(client_rows[client])[: self.attack.clips]:
                other_senders = np.resize(rng.permutation(others), self.senders - 1)
                owners.append(client)
                clips.append([row, *(rng.choice(client_rows[other]) for other in other_senders)])
        return np.array(owners), np.array(clips)

    def _build_shadow_federation(
        self, rng: np.random.Generator
    ) -> tuple[SelfTraining, np.ndarray, list[Words]]:
        """The attacker's federation, which has auxiliary clips alone, with its uploads' clips and
        words."""
        real = self.federation
        records = real.records.take(rng.permutation(self.data.aux)[: self.attack.shadows])
        clips = self._sample_cohorts(len(records), rng)
        transcript_words = self._decode_words(records.labels, clips)
        if self.kind == UNLABELLED:
            records = replace(records, labels=np.zeros_like(records.labels))
        shadow_federation = replace(
            real,
            records=records,
            pipeline=replace(real.pipeline, aggregator=PlainSum()),
            seed=ATTACKERS_SEED + real.seed,
            sums_only=real.hides_updates,
            pseudo_label_cache=[],
        )
        return shadow_federation, clips, transcript_words

    def _sample_cohorts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """As many uploads as there are clips, with each clip once in each column."""
        return np.column_stack([rng.permutation(count) for _ in range(self.senders)])

    def _iter_uploads(self, federation: SelfTraining, clips: np.ndarray) -> Iterator[Upload]:
        federation = replace(federation, clients=tuple(clips.reshape(-1, 1)), poisoners=None)
        ledger = torch.zeros(clips.size, dtype=torch.int64)
        # These clients are new, so they have only what everyone was sent.
        state = State(self.state.weights, ledger, self.state.round, self.state.server)
        if TEACHER in self.state.clients:
            state = replace(state, clients=state.clients | {TEACHER: self.state.clients[TEACHER]})
        size = max(1, _MAX_WEIGHTS_PER_BATCH // len(state.weights))
        size = self.senders if federation.hides_updates else size
        for start in range(0, clips.size, size):
            cohort = Cohort(tuple(range(start, min(clips.size, start + size))))
            uploads = federation.run_round(state, cohort).observation.uploads
            if not uploads or not all(upload.update.isfinite().all() for upload in uploads):
                raise UnusableUploadError
            yield from uploads

    def _decode_words(self, labels: np.ndarray, clips: np.ndarray) -> list[Words]:
        alphabet = self.data.schema.classes
        return [
            frozenset(" ".join(decode_transcripts(labels[clip_indices], alphabet)).split())
            for clip_indices in clips
        ]
