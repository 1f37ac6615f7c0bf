"""The content of `run.json`: what was run, on what, and what the attackers were given."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from fedmm_audit.config.scenario import Plan
from fedmm_audit.data.records import Dataset
from fedmm_audit.data.tokens import compute_bucket_share
from fedmm_audit.reporting.run import FORMAT
from fedmm_audit.runner.plan import Planner
from fedmm_audit.runner.tuning import get_tuned_values
from fedmm_audit.runner.variant_results import VariantResults
from fedmm_audit.scoring.verdicts import SCALES
from fedmm_audit.version import __version__

_LIBRARIES = ("torch", "numpy", "scipy", "pandas", "opacus", "transformers", "peft")
_MAX_MIX_ROWS = 100


def describe_run(
    plan: Plan,
    all_results: list[VariantResults],
    timings: dict[str, float],
    workers: int,
    planner: Planner,
) -> dict:
    datasets = {variant_results.data.digest: variant_results for variant_results in all_results}
    return {
        "format": FORMAT,
        "title": plan.title,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"fedmm-audit": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        "device": planner.device,
        "seeds": list(plan.seeds),
        "attack_versions": {
            attack.label: planner.attack_version(attack) for attack in plan.attacks
        },
        "attack_declarations": {attack.label: attack.get_declaration() for attack in plan.attacks},
        "metric_versions": {metric: scale.version for metric, scale in SCALES.items()},
        "data": {
            key: _describe_data(variant_results.data) for key, variant_results in datasets.items()
        },
        "variants": [_describe_variant(variant_results, plan) for variant_results in all_results],
        "timings": {"workers": workers, "seconds": timings},
    }


def _describe_variant(variant_results: VariantResults, plan: Plan) -> dict:
    variant = variant_results.variant
    return {
        "configuration": variant.name,
        "variant": variant.label,
        "swept": variant.swept,
        "control": variant.control,
        "data": variant_results.data.digest,
        "settings": variant.setup.plain(),
        "tuned": get_tuned_values(variant.setup) if plan.tune else {},
        "trainings": [
            {"seed": seed}
            | {
                key: training[key]
                for key in ("parameters", "chosen_round", "diverged_at", "seconds")
            }
            for seed, training in variant_results.trainings.items()
        ],
        "subsets": variant_results.variant_jobs.victims.subsets,
        "screening": _describe_screening(variant_results),
        "unseeded_defenses": sorted(
            {
                name
                for *_, result in variant_results.attacks
                for name in result.get("unseeded_defenses", ())
            }
        ),
        "refused_rounds": sum(result.get("refused", 0) for *_, result in variant_results.attacks),
        "attack_seconds": round(
            sum(result["seconds"] for *_, result in variant_results.attacks), 2
        ),
    }


def _describe_screening(variant_results: VariantResults) -> dict | None:
    """Totals over the seeds; `absent_clients` is the maximum over the seeds."""
    if not variant_results.screenings:
        return None
    totals = {
        key: sum(s[key] for s in variant_results.screenings) for key in ("uploads", "outliers")
    }
    return totals | {
        "absent_clients": max(t["absent_clients"] for t in variant_results.trainings.values())
    }


def _describe_data(data: Dataset) -> dict:
    sizes = np.array([len(rows) for rows in data.clients])
    return {
        "credit": data.credit,
        "public": data.public,
        "metric": data.schema.metric,
        "multi_label": data.schema.multi_label,
        "classes": data.schema.classes,
        "modalities": [
            {k: v for k, v in asdict(m).items() if k != "vocabulary"}
            | {"columns": [column.name for column in m.columns], "tokenizer": bool(m.tokenizer)}
            for m in data.schema.modalities
        ],
        "clients": len(sizes),
        "client_records": {
            "least": int(sizes.min()),
            "median": float(np.median(sizes)),
            "most": int(sizes.max()),
        },
        "records": {
            "train": int(sizes.sum()),
            "dev": len(data.dev),
            "test": len(data.test),
            "aux": len(data.aux),
        },
        "bucket_shares": _compute_bucket_shares(data),
        "label_mix": [] if data.schema.is_regression else _compute_label_mix(data),
        "cautions": data.cautions,
    }


def _compute_bucket_shares(data: Dataset) -> dict[str, float | None]:
    """For each text without a tokenizer, the share of the clients' words that are hash buckets."""
    values, rows = data.open().values, np.concatenate(data.clients)
    return {
        m.name: compute_bucket_share(m.vocabulary, values[m.name][rows])
        for m in data.schema.modalities
        if m.form == "tokens" and not m.tokenizer
    }


def _compute_label_mix(data: Dataset) -> list[list[float]]:
    """Class shares of evenly spaced clients, sorted by their mix so that no row names a client."""
    labels = data.open().labels
    counts = np.array([data.schema.targets(labels[rows]).sum(0) for rows in data.clients], float)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shares = shares[np.lexsort((-shares.max(1), shares.argmax(1)))]
    kept = np.linspace(0, len(shares) - 1, min(len(shares), _MAX_MIX_ROWS)).round().astype(int)
    return shares[kept].round(3).tolist()
