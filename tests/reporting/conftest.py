"""Synthetic runs with specified gains, whose verdicts come from the real scoring code."""

from base64 import b64encode
from dataclasses import dataclass, field
from io import BytesIO
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedmm_audit.config.policy import Policy
from fedmm_audit.limitations import Cause, encode_limitations, limit_if
from fedmm_audit.reporting.findings import derive_findings
from fedmm_audit.reporting.gate.gating import Gate
from fedmm_audit.reporting.report import build_report
from fedmm_audit.reporting.run import CURVE_COLUMNS, FORMAT, RESULT_COLUMNS, SAMPLE_COLUMNS, Run
from fedmm_audit.reporting.storage import read_run, write_run
from fedmm_audit.reporting.summary import summarize_run
from fedmm_audit.scoring.verdicts import check_control, decide_verdict, measure_leak

VICTIMS_PER_SEED = 16
ROUNDS = (1, 20)
# Values are (baseline, maximum deviation of a victim's score from the mean).
MEASURES = {
    ("image", "psnr"): (12.0, 0.5),
    ("text", "token_f1"): (0.1, 0.02),
    ("label", "label_overlap"): (0.1, 0.0),
}


@dataclass
class Variant:
    """`gains` are the adaptive attack's, by metric or by (metric, round); the rest are zero."""

    label: str
    gains: dict = field(default_factory=dict)
    defense: str | None = "pruning"
    accuracy: float = 0.55
    swept: dict = field(default_factory=dict)
    aware: bool = True
    finite: bool = True
    diverged_at: int | None = None
    costs: list = field(default_factory=list)

    @property
    def name(self):
        return f"{self.label} {self.swept}" if self.swept else self.label


def build_run(*variants, control=None, attacks=("dlg", "adaptive"), seeds=(0, 1, 2), text=None):
    """`control` holds the undefended gains. `text` fills every user-supplied field."""
    strong = {"psnr": 20, "token_f1": 0.8, "label_overlap": 0.9}
    undefended = Variant("none", strong if control is None else control, None, 0.6)
    variants = (undefended, *variants)
    results, samples, curves, controls = [], [], [], {}
    for variant in variants:
        identity = {"variant": variant.label, **variant.swept, "configuration": variant.name}
        summaries, scores = _build_leak_rows(variant, attacks, seeds, controls)
        results += [identity | row for row in (*_build_cost_rows(variant, len(seeds)), *summaries)]
        samples += [identity | row for row in scores]
        test_set = {"test_variance": 1e-4, "test_units": 400}
        samples += [
            identity | {"seed": seed} | test_set | row
            for seed, row in product(seeds, _build_cost_rows(variant, len(seeds)))
        ]
        curves += [
            identity
            | {"seed": seed, "round": number, "split": "test", "metric": "accuracy"}
            | {"value": variant.accuracy * number / 20}
            for seed, number in product(seeds, (10, 20))
        ]
    swept = list(dict.fromkeys(key for variant in variants for key in variant.swept))
    tables = (
        pd.DataFrame(rows, columns=["variant", *swept, *columns], dtype=object)
        for rows, columns in zip(
            (results, samples, curves), (RESULT_COLUMNS, SAMPLE_COLUMNS, CURVE_COLUMNS), strict=True
        )
    )
    attack_settings = [
        {"name": "matching" if a == "dlg" else a, "label": a, "max_guesses": 16} for a in attacks
    ]
    settings = {"attacks": attack_settings, "victims": {"subsets": False}}
    examples = [e for variant in variants for e in _build_examples(variant, text)] if text else []
    return Run(settings, _build_metadata(variants, seeds, text or "plain"), *tables, examples)


def _build_cost_rows(variant, seeds):
    def build_row(metric, value, half_width=0.0):
        return {
            "metric": metric,
            "value": value,
            "ci_low": value - half_width,
            "ci_high": value + half_width,
        }

    rows = [
        build_row("accuracy", variant.accuracy, 0.02) | {"baseline": 0.3},
        build_row("upload_bytes", 1e6),
        {"metric": "rounds_to_target", "target": 0.54, "n": 0},
        *(build_row(cost["metric"], cost["value"]) | cost for cost in variant.costs),
    ]
    return [{"n": seeds, "unit": "seed", "status": "ok"} | row for row in rows]


def _build_leak_rows(variant, attacks, seeds, controls):
    summaries, samples = [], []
    victim_seeds = np.repeat(seeds, VICTIMS_PER_SEED)
    spread = np.tile(np.linspace(-1, 1, VICTIMS_PER_SEED), len(seeds))
    for key in product(attacks, ROUNDS, MEASURES):
        attack, number, (modality, metric) = key
        baseline, max_deviation = MEASURES[modality, metric]
        ignores = attack == "dlg" and variant.defense is not None
        gain = 0 if ignores else variant.gains.get((metric, number), variant.gains.get(metric, 0))
        values = baseline + gain + max_deviation * spread
        leak = measure_leak(
            metric, values, np.full(len(values), baseline), victim_seeds, len(values)
        )
        limitations = (
            limit_if(ignores, Cause.DEFENSE_IGNORED)
            + limit_if(not variant.aware, Cause.DEFENSE_NOT_MODELLED, "mine")
            + limit_if(not variant.finite, Cause.ATTACK_DIVERGED)
            + limit_if(variant.diverged_at, Cause.TRAINING_DIVERGED)
            + check_control(controls.setdefault(key, leak))
        )
        status, verdict = decide_verdict(leak, limitations)
        slice_key = {"attack": attack, "observer": "server", "round": number, "victims": "1"}
        slice_key |= {"modality": modality, "metric": metric, "worst_case": False}
        shared = slice_key | {"baseline": baseline} | encode_limitations(limitations)
        summaries += [
            shared
            | dict(zip(("value", "ci_low", "ci_high"), leak.score, strict=True))
            | dict(zip(("gain", "gain_low", "gain_high"), leak.gain, strict=True))
            | {"n": len(values), "unit": "client", "status": status, "verdict": verdict},
            slice_key | {"victims": "17+", "n": 0, "status": "inconclusive", "verdict": "untested"},
        ]
        samples += [
            shared
            | {
                "seed": seed,
                "victim": victim,
                "value": value,
                "probe": victim == 0,
                "finite": variant.finite,
                "near_copy": False,
            }
            for victim, (seed, value) in enumerate(zip(victim_seeds, values, strict=True))
        ]
    return summaries, samples


def _build_examples(variant, text):
    file = BytesIO()
    Image.new("RGB", (4, 4), "teal").save(file, "PNG")
    views, wave = ("original", "reconstruction", "blind_guess"), np.sin(np.arange(64) / 5).tolist()
    shared = {"configuration": variant.name, "attack": "adaptive", "round": 1, "victims": "1"}
    shared |= {"value": 1.0, "baseline": 0.1, "probe": False, "rank": "best", "worst_case": False}
    return [
        shared
        | {"modality": "image", "metric": "psnr", "kind": "picture"}
        | dict.fromkeys(views, b64encode(file.getvalue()).decode()),
        shared
        | {"modality": "motion", "metric": "snr", "kind": "lines"}
        | {view: [wave, wave] for view in views},
        shared
        | {"modality": "text", "metric": "token_f1", "kind": "words"}
        | {"original": ["confidential", text], "recovered": [True, False]}
        | {"other_words": [text], "other_count": 1},
    ]


def _build_metadata(variants, seeds, text):
    data = {
        "credit": text,
        "public": False,
        "metric": "accuracy",
        "classes": [text, "other"],
        "modalities": [{"name": "image", "form": "pixels"}, {"name": "text", "form": "tokens"}],
        "clients": 60,
        "client_records": {"least": 1, "median": 1.0, "most": 4},
        "records": {"train": 90, "dev": 10, "test": 50, "aux": 20},
        "label_mix": [[1.0, 0.0], [0.25, 0.75]],
    }
    variant_metadata = [
        {
            "configuration": variant.name,
            "variant": variant.label,
            "swept": variant.swept,
            "control": "none" if variant.defense else variant.name,
            "data": "digest",
            "settings": {
                "data": {"name": "manifest.csv", "partition": {"name": "natural"}},
                "train": {"rounds": 20, "evaluations": 2},
                "defense": [{"name": variant.defense}] if variant.defense else [],
                "observer": "server",
                "noise": {},
                "poisoning": None,
            },
            "tuned": {},
            "subsets": False,
            "screening": {"uploads": 90, "outliers": 0, "absent_clients": 7}
            if variant.defense
            else None,
            "unseeded_defenses": [],
            "refused_rounds": 0,
            "trainings": [{"seed": seed, "diverged_at": variant.diverged_at} for seed in seeds],
        }
        for variant in variants
    ]
    return {
        "format": FORMAT,
        "title": text,
        "finished": "2030-01-01T00:00:00+00:00",
        "versions": {"fedmm-audit": "0"},
        "seeds": list(seeds),
        "attack_versions": {"dlg": "1", "adaptive": "1"},
        "metric_versions": {"psnr": 1},
        "data": {"digest": data},
        "variants": variant_metadata,
    }


def _replace_task_metric(run, metric, baseline):
    """The same run, with each variant's `accuracy` read as another metric."""
    run.results.loc[run.results["metric"] == "accuracy", "baseline"] = baseline
    for table in (run.results, run.samples, run.curves):
        table.loc[table["metric"] == "accuracy", "metric"] = metric
    run.metadata["data"]["digest"]["metric"] = metric
    return run


@pytest.fixture(scope="session")
def replace_task_metric():
    return _replace_task_metric


@pytest.fixture(scope="session")
def make_variant():
    return Variant


@pytest.fixture(scope="session")
def make_run():
    return build_run


@pytest.fixture
def make_summary(tmp_path):
    def summarize_stored_run(run):
        write_run(run, tmp_path)
        return summarize_run(read_run(tmp_path))

    return summarize_stored_run


@pytest.fixture
def make_findings(make_summary):
    return lambda *variants, **options: "\n".join(
        derive_findings(make_summary(build_run(*variants, **options)))
    )


@pytest.fixture(scope="session")
def injection_text():
    return (
        '=1+1 <script>alert(1)</script> <img src=x> | $\\frac{$ [a](b) "q", \x1b[2J\r\n漢'
        + "w" * 90
    )


@pytest.fixture
def make_report(make_summary, monkeypatch):
    """The report of a run under a policy, if there are rules, without its figures."""
    monkeypatch.setattr("fedmm_audit.reporting.report.draw_figures", lambda _: [])

    def build_gated_report(run, *rules, **policy_options):
        variants = [(variant["variant"], variant["swept"]) for variant in run.metadata["variants"]]
        gate = Gate(Policy(rules=rules, **policy_options), variants) if rules else None
        return build_report(make_summary(run).run, gate)

    return build_gated_report
