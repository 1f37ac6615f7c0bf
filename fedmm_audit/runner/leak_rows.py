"""Aggregates attack samples into rows of `results.csv`, and checks each against its control."""

from collections.abc import Iterator
from itertools import groupby, product
from operator import itemgetter

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.data.attributes import LABEL_MIX, binarize_attributes
from fedmm_audit.data.records import LABELS
from fedmm_audit.limitations import Cause, encode_limitations, limit_if
from fedmm_audit.reporting.run import ALL_CLIENTS, WORST_CASE_ROUND
from fedmm_audit.runner.speech import ONE_CLIP, iter_transcript_slices, list_membership_modalities
from fedmm_audit.runner.variant_results import VariantResults
from fedmm_audit.scoring.leak_measurements import (
    Leaks,
    apply_rank_tests,
    get_ranking_metrics,
    measure_rankings,
    measure_scores,
)
from fedmm_audit.scoring.leakage import metrics_for
from fedmm_audit.scoring.verdicts import check_control, decide_verdict

SLICE = ("attack", "round", "victims", "modality", "metric")


def get_slice(row: dict) -> tuple:
    """The worst cases of all rounds make one slice."""
    row = row | {"round": WORST_CASE_ROUND} if row["worst_case"] else row
    return itemgetter(*SLICE)(row)


def build_leak_rows(all_results: list[VariantResults]) -> dict[str, list[dict]]:
    """By configuration, a row for every slice that an attack aimed at."""
    measured = {
        (results.variant.name, kind): _measure_leaks(results, results.collect_rows(kind))
        for results, kind in product(all_results, ("samples", "control_samples"))
    }
    measured = dict(zip(measured, apply_rank_tests(list(measured.values())), strict=True))
    rows = {}
    for results in all_results:
        name, control = results.variant.name, measured[results.variant.control, "samples"]
        controls = {key: leak for key, leak in control.items() if key[1] != WORST_CASE_ROUND}
        controls |= measured[name, "control_samples"]
        rows[name] = list(_build_rows(results, measured[name, "samples"], controls))
    return rows


def _measure_leaks(results: VariantResults, samples: list[dict]) -> Leaks:
    leaks, expected = {}, _list_expected_slices(results)
    for key, group in groupby(sorted(samples, key=get_slice), get_slice):
        rows = list(group)
        # Each attack that could show this leak gets a share of the level.
        attacks = len({other[0] for other in expected if other[3] == key[3]})
        if key[-1] != "score":
            leaks[key] = measure_scores(rows, attacks)
            continue
        has_subjects = results.data.subjects is not None
        for metric, measured in measure_rankings(rows, attacks, has_subjects):
            leaks[(*key[:-1], metric)] = measured
    return leaks


def _build_rows(results: VariantResults, leaks: Leaks, controls: Leaks) -> Iterator[dict]:
    attacks = {attack.label: attack for attack in results.variant_jobs.attacks}
    worst_cases = [key for key in leaks if key[1] == WORST_CASE_ROUND]
    for key in dict.fromkeys(_list_expected_slices(results) + worst_cases):
        attack, measured = attacks[key[0]], leaks.get(key)
        row = dict(zip(SLICE, key, strict=True)) | {"worst_case": key[1] == WORST_CASE_ROUND}
        row |= {"observer": results.get_observer(attack), "unit": "client", "n": 0}
        row |= {"round": None} if row["worst_case"] else {}
        limitations = results.check_training(attack) + limit_if(not measured, Cause.NO_UPLOAD)
        if measured:
            leak, control = measured.leak, controls.get(key)
            limitations += measured.limitations + check_control(control.leak if control else None)
            row |= measured.columns | {"baseline": leak.baseline}
            row |= zip(("value", "ci_low", "ci_high"), leak.score, strict=True)
            row |= zip(("gain", "gain_low", "gain_high"), leak.gain, strict=True)
        status, verdict = decide_verdict(measured.leak if measured else None, limitations)
        row |= encode_limitations(limitations) | {"status": status, "verdict": verdict}
        yield row if measured else row | {"defense_aware": None}


def _list_expected_slices(results: VariantResults) -> list[tuple]:
    """Every slice that the attacks aim at, whether or not it has samples."""
    attacks = results.variant_jobs.attacks
    return [(attack.label, *rest) for attack in attacks for rest in _iter_slices(results, attack)]


def _iter_slices(results: VariantResults, attack: Attack) -> Iterator[tuple]:
    setup, data, rounds = results.variant.setup, results.data, results.variant_jobs.rounds
    match attack.goal:
        case "reconstruction":
            bands = [
                b for b in results.variant_jobs.bands if attack.bands is None or attack.bands.get(b)
            ]
            measures = [(m.name, name) for m in data.schema.modalities for name in metrics_for(m)]
            if not data.schema.is_regression:
                measures.append((LABELS, "label_overlap"))
            yield from (
                (n, band, *measure) for n, band, measure in product(rounds, bands, measures)
            )
        case "attribute":
            yield from ((rounds[-1], ALL_CLIENTS, n, "auc") for n in binarize_attributes(data))
            yield rounds[-1], ALL_CLIENTS, LABEL_MIX, "label_overlap"
        case "membership":
            for modality in list_membership_modalities(setup, data):
                for metric in get_ranking_metrics(modality):
                    yield setup.train.rounds, ALL_CLIENTS, modality, metric
        case "transcript":
            for round_number, _, modality in iter_transcript_slices(setup, data, rounds):
                yield round_number, ONE_CLIP, modality, "token_f1"
