"""The job that tests a run's claimed ε with canaries, and checks its mechanism directly."""

import json
from math import inf
from pathlib import Path

from fedmm_audit.adversaries.canary_game import CanaryGame, count_canaries
from fedmm_audit.adversaries.claims import Claim, build_claims, count_max_participations
from fedmm_audit.adversaries.mechanism_probes import Probes
from fedmm_audit.config.attacks import CanaryAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.defenses.dp_sgd import PrivateTraining
from fedmm_audit.federation.round import Federation
from fedmm_audit.protocols import Guarantee, ProgressCallback, scale_progress
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.plan import RESULT, make_job
from fedmm_audit.scoring.claim_tests import build_claim_row, measure_epsilon, measure_noise
from fedmm_audit.scoring.epsilon_bounds import Assumption
from fedmm_audit.scoring.mechanism_checks import CORRECT, Measurement, measure_sensitivity
from fedmm_audit.streams import derive_rng


@make_job
def run_attack(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    settings: CanaryAttack,
    training_directory: Path,
) -> dict:
    rows = []
    training = json.loads((training_directory / RESULT).read_text())
    with assemble(setup, data, seed) as (federation, schedule):
        rounds = count_max_participations(schedule, training["diverged_at"] or setup.train.rounds)
        guarantees = [Guarantee(**stated) for stated in training["guarantees"]]
        claims = build_claims(setup, guarantees, settings, rounds)
        level = (1 - settings.confidence) / max(1, sum(claim.epsilon < inf for claim in claims))
        for index, claim in enumerate(claims):
            count = count_canaries(settings, claim, setup)
            members = derive_rng(seed, "canary coins", index).random(count) < 0.5
            game = CanaryGame(setup, data, schedule, federation.model.layout, claim)
            scores = game.compute_scores(
                members, scale_progress(report_progress, index / len(claims), 1 / len(claims))
            )
            stated = {"unit": claim.unit, "observer": claim.observer, "delta": claim.delta}
            for assumes in _select_assumptions(claim, federation):
                bound = measure_epsilon(scores, members, assumes, claim.delta, level)
                row = build_claim_row(claim.epsilon, "epsilon_lower", bound)
                rows.append(stated | row | {"assumes": assumes})
            checks = _probe_mechanism(federation, setup, claim, level)
            rows += [stated | build_claim_row(claim.epsilon, m, checks.get(m)) for m in CORRECT]
    return {"rows": rows}


def _select_assumptions(claim: Claim, federation: Federation) -> list[Assumption]:
    """Only those that fit the mechanism. Sampling bends a Gaussian mechanism's curve."""
    procedure = federation.pipeline.procedure
    sampled = isinstance(procedure, PrivateTraining) and procedure.sample_rate < 1
    if claim.epsilon == inf or claim.noise is None or (sampled and claim.unit != "client"):
        return ["nothing"]
    if claim.noise == "laplace":
        return ["nothing", "laplace_tradeoff"]
    return ["nothing", "gaussian_tradeoff", "gaussian_dp"]


def _probe_mechanism(
    federation: Federation, setup: ExperimentConfig, claim: Claim, level: float
) -> dict[str, Measurement | None]:
    if claim.epsilon == inf or not (claim.noise and claim.clip and claim.rounds):
        return {}
    probes = Probes(federation, setup.defense, claim, claim.clip)
    power = 2 if claim.noise == "gaussian" else 1
    tensors = list(federation.model.layout.slices.values())
    checks = measure_noise(
        probes.sample_noise(), tensors, probes.compute_required_noise(), power, level
    )
    if neighbours := probes.compute_neighbours():
        checks["sensitivity_ratio"] = measure_sensitivity(*neighbours, power).divide_by(claim.clip)
    return checks
