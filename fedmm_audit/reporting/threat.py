"""The threat model: the attacker's knowledge, and how its outputs are scored."""

from collections.abc import Iterator

from fedmm_audit.data.records import SPEECH_METRIC
from fedmm_audit.reporting.assumptions import list_assumptions
from fedmm_audit.reporting.exchange import describe_exchange_knowledge
from fedmm_audit.reporting.formatting import format_list
from fedmm_audit.reporting.run import ALL_CLIENTS
from fedmm_audit.reporting.summary import RunSummary, format_names

_GOALS: dict[str, dict[str, object]] = {
    "reconstruction": {"goal": "reconstruction"},
    "membership from the model": {"goal": "membership", "reads_uploads": False},
    "membership from updates": {"goal": "membership", "reads_uploads": True},
    "attributes": {"goal": "attribute"},
    "transcripts": {"goal": "transcript"},
    "a malicious server": {"malicious_server": True},
}
"""What an attack declares if it tests each goal."""
_AGGREGATE_VIEW = "only the cohort's weighted mean"


def list_untested_goals(summary: RunSummary) -> list[str]:
    speech = any(config.metric == SPEECH_METRIC for config in summary.configurations)
    return [goal for goal in _list_goals_not_run(summary) if speech or goal != "transcripts"]


def _list_goals_not_run(summary: RunSummary) -> list[str]:
    declarations = [attack.items() for attack in summary.run.attacks]
    return [
        goal for goal, match in _GOALS.items() if not any(match.items() <= d for d in declarations)
    ]


def uses_subset_probes(summary: RunSummary) -> bool:
    return any(config.subsets for config in summary.configurations)


def _tests_any_goal(summary: RunSummary, *goals: str) -> bool:
    return not set(goals) <= set(_list_goals_not_run(summary))


def _reads_uploads(summary: RunSummary) -> bool:
    return any(attack["reads_uploads"] for attack in summary.run.attacks)


def _tests_membership(summary: RunSummary) -> bool:
    return _tests_any_goal(summary, "membership from the model", "membership from updates")


def summarize_threat_model(summary: RunSummary) -> str:
    return " ".join(filter(None, (_describe_attacker(summary), _describe_poisoning(summary))))


def _describe_poisoning(summary: RunSummary) -> str:
    plans = [plan for config in summary.configurations if (plan := config.settings["poisoning"])]
    if not plans:
        return ""
    kinds = format_list(plan["name"].replace("_", " ") for plan in plans)
    return f"Up to {max(plan['fraction'] for plan in plans):.0%} of clients are malicious: {kinds}."


def _describe_aggregation(summary: RunSummary) -> str:
    """`observer=aggregate` also sees only aggregates, but without the protocol."""
    defenses = (item for config in summary.configurations for item in config.settings["defense"])
    is_secure = any(defense["name"] == "secagg" for defense in defenses)
    return "secure aggregation" if is_secure else "aggregation"


def _describe_attacker(summary: RunSummary) -> str:
    if not summary.attacked:
        audited = any(config.audits for config in summary.configurations)
        return "Nobody tries to recover the data." + " Planted canaries test each ε." * audited
    aggregated = any(config.is_aggregated for config in summary.configurations)
    behaviour = (
        "chooses the models that clients get"
        if _tests_any_goal(summary, "a malicious server")
        else "is honest-but-curious: it follows the protocol"
    )
    observation = "the released model"
    if _reads_uploads(summary):
        observation = (
            "each client's update"
            + f" or, under {_describe_aggregation(summary)}, {_AGGREGATE_VIEW}" * aggregated
        )
    auxiliary_data = "public records, but none of its victims'"
    if _tests_membership(summary):
        auxiliary_data = (
            "public records. For membership it also holds the candidates, but not the coin flips"
        )
    return (
        f"The attacker {behaviour} and reads {observation}. It knows the model and holds "
        f"{auxiliary_data}. A leak is a result that depends on the victim and beats the baseline."
    )


def describe_threat_model(summary: RunSummary) -> dict[str, list[str]]:
    if not summary.attacked:
        return {}
    secrets = {
        "In reconstruction, any victim's record, label or length.": _tests_any_goal(
            summary, "reconstruction"
        ),
        "Which candidates were trained on.": _tests_membership(summary),
        "Any victim's attribute, record or label.": _tests_any_goal(summary, "attributes"),
        "For transcripts, any victim's clip or words.": _tests_any_goal(summary, "transcripts"),
        "Dropout masks and noise seeds.": True,
        "Any score: restarts and iterates are chosen without the truth.": True,
    }
    assumptions = list(list_assumptions(summary.defended))
    return {
        "Given": list(_describe_knowledge(summary)),
        "Not given": [secret for secret, applies in secrets.items() if applies],
        "How attacks are scored": [
            *_describe_inference_scoring(summary),
            *_describe_reconstruction_scoring(summary),
        ],
    } | ({"Assumed": assumptions} if assumptions else {})


def _describe_inference_scoring(summary: RunSummary) -> Iterator[str]:
    if _tests_membership(summary):
        yield (
            "A fair coin put each candidate into training or kept it out, so these runs train on "
            "about half of the data. Copies and overlapping windows share one flip."
        )
    if _tests_any_goal(summary, "attributes"):
        yield "An attribute's baseline is given each client's true labels, and no update."
    if _tests_any_goal(summary, "transcripts"):
        yield (
            "Transcripts are sought in worst-case probes: a client trains on one of its clips, "
            "from the run's saved state. Token F1 scores the set of words truly said, or under "
            f"{_describe_aggregation(summary)} those of the cohort. Only words that auxiliary "
            "clips hold can be found."
        )


def _list_modalities(summary: RunSummary, *forms: str) -> list[str]:
    described = (m for config in summary.configurations for m in config.data["modalities"])
    return [m["name"] for m in described if m["form"] in forms and not m.get("columns")]


def _describe_knowledge(summary: RunSummary) -> Iterator[str]:
    configurations = summary.configurations
    public = ["broadcast weights", "architecture", "training settings"]
    yield f"The {format_list(public + ['vocabulary'] * bool(_list_modalities(summary, 'tokens')))}."
    aggregated = [config for config in configurations if config.is_aggregated]
    if _reads_uploads(summary):
        yield "The upload: one client's update" + (
            f"; under {format_names(aggregated)}, {_AGGREGATE_VIEW}." if aggregated else "."
        )
    yield from describe_exchange_knowledge(summary)
    if _tests_any_goal(summary, "reconstruction", "attributes"):
        has_epsilon = any(config.epsilons for config in configurations)
        yield "The senders' record counts" + (
            ", even under differential privacy, which would otherwise hide them."
            if has_epsilon
            else "."
        )
    if _tests_membership(summary):
        yield "For membership, every client's possible records, with their labels."
    counts = format_list(f"{config.data['records']['aux']:,}" for config in configurations)
    yield f"Public auxiliary records from other clients ({counts} are set aside)."
    for attack in summary.run.attacks:
        if attack["description"]:
            yield f"The attack {attack['label']} {attack['description']}."


def _describe_reconstruction_scoring(summary: RunSummary) -> Iterator[str]:
    if not _tests_any_goal(summary, "reconstruction"):
        return
    max_guesses = format_list(
        a["max_guesses"] for a in summary.run.settings["attacks"] if "max_guesses" in a
    )
    yield (
        f"At most {max_guesses} records are reconstructed from an upload (gradient inversion). "
        "They are paired with the true records by best match, for each modality, and the baseline "
        "is paired the same way."
    )
    yield (
        "A leak is shown by an exact rank test of each true record against decoys of its class, "
        "corrected over the whole run, or by one near-copy."
    )
    samples = summary.run.samples.dropna(subset="attack")
    samples = samples[samples["victims"] != ALL_CLIENTS]
    uploads = samples.drop_duplicates(["configuration", "seed", "round", "victim"])
    aggregated = any(config.is_aggregated for config in summary.configurations)
    aggregation = _describe_aggregation(summary)
    if probes := int(uploads["probe"].sum()):
        yield (
            f"{probes} of {len(uploads)} attacked uploads are probes, replayed from the run's "
            "saved state: the victim was not in that round's real cohort"
            f"{', trained on fewer records than it holds' * uses_subset_probes(summary)}"
            f"{', got a forged model' * _tests_any_goal(summary, 'a malicious server')}"
            f"{f' or, under {aggregation}, got a simulated cohort of its own' * aggregated}."
        )
    if aggregated:
        yield (
            f"Under {aggregation}, token F1 and label overlap are scored against the whole "
            "cohort's words and labels: the server learns which occur, not whose they are."
        )
    if frozen := _list_modalities(summary, "vector", "sequence"):
        yield f"For {format_list(frozen)}, frozen features are reconstructed, not raw media."
    yield from _describe_text_scores(summary)


def _describe_text_scores(summary: RunSummary) -> Iterator[str]:
    datasets = [config.data for config in summary.configurations]
    texts = [m for data in datasets for m in data["modalities"] if m["form"] == "tokens"]
    if any(m.get("tokenizer") for m in texts):
        yield "Token F1 scores sets of tokens, ROUGE-L tokens in order, without special tokens."
    if not all(m.get("tokenizer") for m in texts):
        yield "Token F1 scores sets of words, ROUGE-L words in order. #12 is a hash bucket."
    shares = (item for data in datasets for item in data.get("bucket_shares", {}).items())
    for name, share in dict.fromkeys(shares):
        if share is not None:
            remedy = " Recovering one does not name the word; data.tokenizer avoids that."
            finding = f"In {name}, {share:.1%} of the clients' words are only hash buckets."
            yield finding + remedy * bool(share)
