"""What each attack and leak metric gives on fixed toy data, beside its declared version.

`python tests/output_versions.py` records the outputs of those whose version is new.
"""

import json
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import numpy as np
import torch

import toy
from fedmm_audit.attacks.inference import transcripts
from fedmm_audit.cache import Cache
from fedmm_audit.config.attacks import BuiltInAttack
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.runner.plan import Planner
from fedmm_audit.runner.variant_jobs import VariantJobs
from fedmm_audit.runner.variant_results import VariantResults
from fedmm_audit.scoring import tabular
from fedmm_audit.scoring.ranking import MEMBERSHIP_METRICS, Ranking, measure_ranking
from fedmm_audit.scoring.scorer import Scorer
from fedmm_audit.scoring.verdicts import SCALES

RECORD = Path(__file__).with_suffix(".json")
SEARCH = {"steps": 3, "prior_steps": 0}
NOISE = {"name": "gaussian", "deviation": 0.05}
MALICIOUS = {"observer": "malicious_server", "defense": "secagg"}
CASES = {
    "matching": {"attacks": [{"name": "inverting_gradients", "steps": 2}]},
    "adaptive": {
        "attacks": [{"name": "adaptive"} | SEARCH],
        "defense": {"name": "pruning", "ratio": 0.5},
    },
    "inconsistent_models": {"attacks": [{"name": "inconsistent_models"} | SEARCH]} | MALICIOUS,
    "imprint": {"attacks": ["imprint"]} | MALICIOUS,
    "loss": {"attacks": ["loss"]},
    "lira": {"attacks": [{"name": "lira", "shadows": 4}]},
    "rmia": {"attacks": [{"name": "rmia", "shadows": 4}]},
    "fedmia": {"attacks": ["fedmia"]},
    "attribute": {"attacks": [{"name": "attribute", "shadows": 16}], "defense": NOISE},
    "dp_audit": {"attacks": [{"name": "dp_audit", "canaries": 200}], "defense": "dp_fedavg"},
}
SETTINGS = {
    "model": toy.SMALL,
    "train": {"rounds": 2, "evaluations": 1, "clients_per_round": 4, "optimizer": "fedavg"},
    "victims": {"rounds": [1], "bands": {"1": 2, "2-4": 1, "5-16": 0, "17+": 0}},
    "variants": {},
    "seeds": [0],
}


def run_job(job, cache):
    inputs = [run_job(needed, cache) for needed in job.inputs]
    function = resolve_name(job.function)
    return cache.get_or_build(
        job.kind, job.key, lambda output: function(output, lambda _: None, *job.arguments, *inputs)
    )


def compute_attack_outputs(name, directory):
    if name == "transcript":
        generator = torch.Generator().manual_seed(0)
        heads = torch.randn(3, 40, 5, 4, generator=generator)
        said = [frozenset({"ab"[int(head[0, 0] > 0)]}) for head in heads[0]]
        views = [transcripts.build_views(heads[0] + noise) for noise in (heads[1], 0, heads[2])]
        return [
            float("a" in words) for words in transcripts.guess_words(*views[:2], said, views[2])
        ]
    schema = toy.schema_of(["pixels", "tokens", "signal"])
    data = toy.dataset(directory / "data", (1, 1, 1, 2, 3, 4, 4, 6), schema, missing=0)
    scenario = load_scenario("smoke", SETTINGS | CASES[name])
    cache = Cache.from_root(directory / "cache")
    variant_jobs = VariantJobs(scenario.plan, scenario.variants[-1], data, Planner(cache, "cpu"))
    for job in variant_jobs.list_jobs():
        run_job(job, cache)
    rows = VariantResults(variant_jobs).collect_rows("rows" if name == "dp_audit" else "samples")
    # Ranks and thresholds jump where rounding differs, so only continuous scores are kept.
    skipped = ("reidentification", "leaked_share", "ssim")
    return [float(np.nan_to_num(row["value"])) for row in rows if row["metric"] not in skipped]


def compute_metric_outputs(directory):
    data, rng = toy.dataset(directory, (1, 3) * 10, missing=0), np.random.default_rng(0)
    records, outputs = data.open(), {metric: [] for metric in SCALES}
    scorer = Scorer(data, records.take(data.aux))
    for victim, noise in enumerate((0.05, 0.3, 1, 3)):
        guesses = {name: values[data.clients[victim]] for name, values in records.values.items()}
        texts = [row[row > 0][::-1] for row in guesses.pop("tokens")]
        guesses = {name: x + noise * rng.normal(size=x.shape) for name, x in guesses.items()}
        guesses |= {"tokens": np.union1d(texts[0], [1, 2]), "label": np.array([1, 0, 0])}
        for row in scorer.score(victim, (victim,), guesses, {"tokens": texts})[0]:
            outputs[row["metric"]] += [row["value"], row["baseline"]]
    table = toy.table_dataset(directory / "table", (1, 3) * 10)
    table_scorer = Scorer(table, table.open().take(table.aux))
    for victim, noise in enumerate((0.05, 0.1, 0.3, 1)):
        rows = table.open().values["tabular"][table.clients[victim]]
        rows += noise * np.random.default_rng(victim).normal(size=rows.shape)
        guesses = {"tabular": rows, "label": np.array([1, 0, 0])}
        for row in table_scorer.score(victim, (victim,), guesses)[0]:
            if row["metric"] in tabular.METRICS:
                outputs[row["metric"]] += [row["value"], row["baseline"]]
    members, clients = rng.random(4000) < 0.5, np.arange(4000) // 200
    ranking = Ranking(members + rng.normal(size=4000), members, clients, 0 * clients)
    for metric in MEMBERSHIP_METRICS:
        outputs[metric] = [measure_ranking(metric, ranking).score.value]
    return outputs


def are_outputs_equal(actual, expected):
    """Up to the rounding of another processor or library version."""
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=0.02, atol=0.02)


def record_new_versions():
    record = json.loads(RECORD.read_text())
    with TemporaryDirectory() as scratch:
        metric_outputs = compute_metric_outputs(Path(scratch, "metrics"))
        versions = {
            name: settings.output_version for name, settings in BuiltInAttack.get_classes().items()
        }
        for name, version in (versions | {k: scale.version for k, scale in SCALES.items()}).items():
            if record.get(name, {}).get("version") != version:
                outputs = metric_outputs.get(name) or compute_attack_outputs(name, Path(scratch))
                record[name] = {"version": version, "outputs": np.round(outputs, 3).tolist()}
    lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_new_versions()
