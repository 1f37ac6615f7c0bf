"""Whole audits of a tiny recognizer, and what they refuse."""

import pytest
import torch

from fedmm_audit import InputError, TranscriptAttack, audit
from fedmm_audit.config.scenario import load_scenario


@pytest.fixture
def run(clips, tiny_model, speech_cache, tmp_path):
    def run(scenario, changes):
        settings = {
            "data": {"name": str(clips), "partition": "natural"},
            "model.speech": {"name": tiny_model, "layers": 1},
            "train.rounds": 8,
            "train.lr": 0.1,
            "train.batch_size": 4,
            "train.moca.supervised_rounds": 6,
            "noise.missing_label": 0.5,
            "seeds": [0],
            "workers": 1,
            "cache": speech_cache.root,
            "out": tmp_path / "run",
        }
        return audit(scenario, settings | changes)

    return run


def test_ablations_are_compared_in_pairs(run):
    variants = {
        "same": {"train": {"evaluations": 2}},
        "untrained": {"train": {"lr": 1e-9}},
        "central": {"train": {"optimizer": "centralized"}},
    }
    result = run(
        "moca_ablations", {"variants": variants, "train.evaluations": 1, "seeds": [0, 1, 2]}
    )
    table = result.table.set_index(["metric", "variant"]).sort_index()
    wer, change = table.loc["wer"], table.loc["wer_change"]
    assert wer.ci_high["none"] < wer.baseline["none"] == pytest.approx(0.8)
    assert change.loc["same", ["value", "ci_low", "ci_high"]].tolist() == [0, 0, 0]
    assert change.value["central"] == pytest.approx(wer.value["central"] - wer.value["none"])
    assert "none" not in change.index
    assert "really worse with untrained" in " ".join(result.findings)
    assert "may be chance with same" in " ".join(result.findings)


def test_labelled_and_unlabelled_clips_leak_until_noise_drowns_them(run):
    noise = {"name": "dp_sgd", "noise_multiplier": 200, "client_size": 20}
    changes = {
        "train.moca.curriculum": "none",
        "variants": {"private": {"defense": noise}, "summed": {"observer": "aggregate"}},
        "attacks": ["loss", "fedmia", {"name": "transcript", "clips": 6}],
        "victims.rounds": [1, 7],
    }
    table = run("moca_asr", changes).table
    words = table[table.attack == "transcript"].set_index(["variant", "round", "modality"])
    assert words.loc["none"].verdict.to_dict() == {
        (1, "labelled_transcript"): "leak",
        (7, "labelled_transcript"): "leak",
        (7, "unlabelled_transcript"): "leak",
    }
    assert "leak" not in set(words.loc["private"].verdict)
    assert (words.loc["summed"].baseline > words.loc["none"].baseline).all()
    auc = table[(table.attack == "fedmia") & (table.metric == "auc")].set_index("variant")
    assert set(auc.modality) == {"labelled_record_membership", "unlabelled_record_membership"}
    assert auc.value["none"].min() > 0.7 > auc.value["private"].max()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"defense": "dp_sgd"}, "curriculum fixes the batches"),
        ({"attacks": "adaptive"}, "built on class labels"),
        ({"attacks": "attribute"}, "built on class labels"),
        ({"attacks": "transcript", "observer": "model"}, "reads uploads"),
        ({"train.optimizer": "fedgen"}, "fedgen generates"),
        ({"noise.label_error": 0.1}, "swaps one class"),
        ({"poisoning": "backdoor"}, "changes classes"),
        ({"model.speech": None}, r"train\.moca trains a speech"),
        ({"model.speech.head": "pretrained"}, "reads the last layer"),
        ({"train.moca.supervised_rounds": 1.0}, "leaves none of the"),
        ({"train.moca.beam": 4}, "cannot give 10 hypotheses"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(changes, reason):
    with pytest.raises(InputError, match=reason):
        load_scenario("moca_ablations", changes)


def test_the_transcript_attack_needs_speech():
    with pytest.raises(InputError, match=r"Set model\.speech"):
        load_scenario("smoke", {"attacks": "transcript"})


@pytest.mark.parametrize("scenario", ["moca_asr", "moca_ablations"])
def test_a_scenario_without_its_data_says_how_to_get_it(scenario, tmp_path):
    with pytest.raises(InputError, match="Get the Free Spoken Digit Dataset from"):
        audit(scenario, {"out": tmp_path / "run"})


class NearestClip(TranscriptAttack):
    def run_attack(self, observation, knowledge, rng):
        shadows = torch.stack([upload.update for upload in observation.shadow_uploads])
        similarities = (torch.cosine_similarity(shadows, u.update) for u in observation.uploads)
        return [knowledge.words[similarity.argmax()] for similarity in similarities]


def test_a_plugin_recovers_words(run):
    attack = {"name": f"{__name__}:NearestClip", "clips": 4}
    changes = {"variants": {}, "attacks": [attack], "victims.rounds": [1], "seeds": [0]}
    (row,) = run("moca_asr", changes).table.query("metric == 'token_f1'").itertuples()
    assert row.value > row.baseline + 0.2
