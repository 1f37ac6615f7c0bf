"""Rejects settings that cannot work together, and attacks whose requirements a set-up lacks."""

from collections.abc import Sequence

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.robustness import NoiseSettings
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.errors import InputError

_ENABLE_HINT = "Set model.speech=facebook/wav2vec2-base-960h, on data with transcripts."


def check_speech(setup: ExperimentConfig) -> None:
    moca, rounds = setup.train.moca, setup.train.rounds
    if moca and not setup.model.speech:
        raise InputError(f"train.moca trains a speech recognizer. {_ENABLE_HINT}")
    if setup.model.speech and (reason := _find_conflict(setup)):
        raise InputError(f"model.speech trains on transcripts, and {reason}.")
    if moca and moca.relabels_after(rounds) >= rounds:
        raise InputError(
            f"train.moca.supervised_rounds={moca.supervised_rounds} leaves none of the "
            f"{rounds} rounds to train on the relabelled clips."
        )
    if moca and moca.curriculum != "none" and any(p.name == "dp_sgd" for p in setup.defense):
        raise InputError(
            "dp_sgd's epsilon needs each batch drawn at random, and a curriculum fixes the "
            "batches by the clips themselves. Set train.moca.curriculum=none, or use dp_fedavg."
        )


def _find_conflict(setup: ExperimentConfig) -> str | None:
    if setup.model.architecture not in ("multimodal", "auto"):
        return f"model.architecture={setup.model.architecture} predicts a class"
    if setup.train.optimizer == "fedgen":
        return "fedgen generates features for a class"
    if setup.train.sharing == "head":
        return "train.sharing=head is for classifiers; a frozen encoder already sends only its head"
    if setup.noise.label_error:
        return "noise.label_error swaps one class for another"
    if setup.poisoning and setup.poisoning.name in ("label_flip", "backdoor"):
        return f"poisoning={setup.poisoning.name} changes classes"
    if setup.captured:
        return "captured updates are attacked by reconstruction, which needs classes"
    for part in setup.defense:
        hooks: set[str] = getattr(part, "training_hooks", set)() - {"client_gradient"}
        if hooks:
            return f"the {min(hooks)} of {part.name} expects a target for each class"
    return None


def check_exchange(setup: ExperimentConfig) -> None:
    """Reject settings that are incompatible with what the clients upload."""
    if setup.train.optimizer == "fedgen" and (reason := _find_fedgen_conflict(setup)):
        raise InputError(f"train.optimizer=fedgen {reason}")
    if setup.train.sharing == "head" and (reason := _find_head_sharing_conflict(setup)):
        raise InputError(f"train.sharing=head {reason}")


def _find_fedgen_conflict(setup: ExperimentConfig) -> str | None:
    needs = "gives the server each client's own head and label counts"
    if any(part.name == "secagg" for part in setup.defense):
        return f"{needs}, and these cannot pass through secagg, which shows only sums."
    if setup.observer == "aggregate":
        return (
            f"{needs}, and the generator hands on what it learns from them, so nobody sees only "
            "sums. Use observer=server."
        )
    if any(p.name == "dp_fedavg" and vars(p)["noise"] == "server" for p in setup.defense):
        return (
            "trains the generator on heads before the server's noise, and sends it to every "
            "client, which voids epsilon. Use dp_fedavg with noise=clients."
        )
    if (robust := setup.train.aggregator.name) != "mean":
        return (
            f"trains the generator on every head, so those that {robust} rejects would still "
            "reach every client. Use train.aggregator=mean."
        )
    if setup.captured:
        return "also sends label counts and a generator, which a captured update does not hold."
    return None


def _find_head_sharing_conflict(setup: ExperimentConfig) -> str | None:
    if setup.train.optimizer in ("scaffold", "centralized"):
        return f"does not go with train.optimizer={setup.train.optimizer}, which has one model."
    if setup.observer == "malicious_server":
        return "lets the server choose only the head, and its attacks here forge whole models."
    if setup.captured:
        return "does not go with a captured update, which is read as a whole model's."
    return None


def check_regression(setup: ExperimentConfig, attacks: Sequence[Attack]) -> None:
    """Reject what needs classes. The task is known only once the data are read."""
    poisoning = setup.poisoning and setup.poisoning.name
    conflicts = {
        f"train.optimizer={setup.train.optimizer}": setup.train.optimizer in ("fedgen", "fedrs"),
        "noise.label_error": setup.noise.label_error > 0,
        f"poisoning={poisoning}": poisoning in ("label_flip", "backdoor"),
    } | {f"The attack {attack.label!r}": attack.goal == "attribute" for attack in attacks}
    if names := [name for name, is_set in conflicts.items() if is_set]:
        raise InputError(f"{names[0]} needs classes, but the labels are regression targets.")


def is_applicable(attack: Attack, train: TrainSettings) -> bool:
    """Centralized training has no uploads, and no mechanism to audit."""
    federated = train.optimizer != "centralized"
    return federated or not (attack.requirements.reads_uploads or attack.goal == "canary")


def check_threat(attack: Attack, setup: ExperimentConfig) -> None:
    """Refuse an attack that the threat model rules out."""
    label, requirements = attack.label, attack.requirements
    if requirements.labels == "transcripts" and not setup.model.speech:
        raise InputError(
            f"The attack {label!r} reads a speech recognizer's updates. {_ENABLE_HINT}"
        )
    if requirements.labels == "classes" and setup.model.speech:
        raise InputError(
            f"The attack {label!r} is built on class labels, and model.speech trains on "
            "transcripts. Use transcript, fedmia, loss, lira, rmia or dp_audit."
        )
    if requirements.reads_uploads and setup.observer == "model":
        raise InputError(
            f"The attack {label!r} reads uploads, and observer=model sees only the released "
            "weights. Use observer=server or observer=aggregate."
        )
    if requirements.malicious_server and setup.observer != "malicious_server":
        raise InputError(
            f"The attack {label!r} changes the model that clients get, and "
            f"observer={setup.observer} only watches. Use observer=malicious_server."
        )


def check_captured(setup: ExperimentConfig, attacks: Sequence[Attack], tunes: bool) -> None:
    assert setup.captured
    setup.captured.find_pairs()
    needs_run = [
        a.label for a in attacks if a.goal != "reconstruction" or a.requirements.malicious_server
    ]
    needs_run += [part.name for part in setup.defense if part.name == "secagg"]
    needs_run += [
        f"{p.name} with epsilon; give noise_multiplier"
        for p in setup.defense
        if getattr(p, "epsilon", None)
    ]
    needs_run += ["noise and poisoning"] * (bool(setup.poisoning) or setup.noise != NoiseSettings())
    needs_run += ["tune"] * tunes + ["membership"] * bool(setup.membership)
    needs_run += [f"observer={setup.observer}"] * (setup.observer != "server")
    if needs_run:
        raise InputError(
            f"A captured update is one client's one round, which rules out {needs_run[0]}."
        )
    if not attacks:
        raise InputError("A captured update needs an attack, such as attacks=adaptive.")


def check_pretrained(setup: ExperimentConfig) -> None:
    data, model = setup.data, setup.model
    if model.lora and not model.pretrained:
        raise InputError("model.lora needs model.pretrained.")
    if data.tokenizer and data.features.text != "tokens":
        raise InputError("data.tokenizer and data.features.text both read the text. Set only one.")
    conflicts = {
        "model.architecture": model.architecture not in ("multimodal", "auto"),
        "model.speech": model.speech,
        "data.tokenizer": data.tokenizer not in (None, model.pretrained),
        "data.features.text": data.features.text != "tokens",
        "data.features.image": data.features.image != "pixels",
    }
    if model.pretrained and (keys := [key for key, is_set in conflicts.items() if is_set]):
        raise InputError(
            f"model.pretrained sets the architecture and preprocessing, so it excludes {keys[0]}."
        )
