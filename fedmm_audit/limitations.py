"""Reasons why a failed attack is no evidence of protection. They are only ever appended."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

SEPARATOR = ";"


class Cause(StrEnum):
    """Each value is a code in the `limitations` column. Stored runs hold them, so none changes."""

    description: str
    remedy: str
    concerns_defense: bool

    def __new__(
        cls, code: str, description: str = "", remedy: str = "", concerns_defense: bool = False
    ) -> Self:
        member = str.__new__(cls, code)
        member._value_, member.description, member.remedy = code, description, remedy
        member.concerns_defense = concerns_defense
        return member

    DEFENSE_IGNORED = (
        "defense_ignored",
        "the attack ignores the defense",
        "run adaptive or lira, or set models_defense on an attack of your own",
        True,
    )
    DEFENSE_NOT_MODELLED = (
        "defense_not_modelled",
        "the attack could neither invert the defense nor show that it loses information",
        "write an attack that models it, or bound its ε",
        True,
    )
    DEFENSE_STATE = (
        "defense_state",
        "the defense mixes in state from earlier rounds, which the attack does not model",
        "attack round 1, or run a membership attack",
        True,
    )
    TRAINING_HOOK = (
        "training_hook",
        "the defense changes local training in a way that the attack cannot replay",
        "run lira or rmia, whose shadow models train under it",
        True,
    )
    MIXED_OUTPUT = (
        "mixed_output",
        "a sum or a later defense mixes this defense's output, so it cannot be inverted",
        "audit the defense alone",
        True,
    )
    MODEL_MISMATCH = (
        "model_mismatch",
        "the real upload contradicts the attack's model of the defense",
        "let the defense depend only on its settings, its input and its context",
        True,
    )
    NOISE_SCALE = (
        "noise_scale",
        "some entries get far less noise than others, or its scale follows the entries",
        "add noise of one scale to every entry of a tensor",
        True,
    )
    NOISE_SHAPE = (
        "noise_shape",
        "the noise repeats values or is concentrated near a few, so it can be removed",
        "use Gaussian or Laplace noise at the update's precision",
        True,
    )
    NOISE_RANK = (
        "noise_rank",
        "the noise is correlated across entries, so some directions get little of it",
        "draw it independently for each entry",
        True,
    )
    NOISE_REUSE = (
        "noise_reuse",
        "the same noise is added to several uploads, so their difference has none",
        "draw new noise for every upload",
        True,
    )
    NOISE_SEED = (
        "noise_seed",
        "the noise has more dimensions than the draws that it took, so a short seed determines it",
        "draw every value from context.generator or context.randomness",
        True,
    )
    UNREAD_TENSORS = (
        "unread_tensors",
        "the defense protects the tensors that the attack reads, but informative ones stay unread",
        "protect every tensor, or write an attack that reads the others",
    )
    UNREAD_BUFFERS = (
        "unread_buffers",
        "clients also upload running statistics, which the attack does not read",
        "freeze the layer, use GroupNorm, or set model.buffers=local if clients keep them",
    )
    UNSUPPORTED_LAYER = (
        "unsupported_layer",
        "no solver matches a layer of the model",
        "write an attack for it, or run a membership attack",
    )
    INEXACT_GRADIENT = (
        "inexact_gradient",
        "the solver needs a nearly exact gradient, and the search that replaces it is weak",
        "run a membership attack, or bound ε",
    )
    SOLVER_NOT_CONVERGED = (
        "solver_not_converged",
        "the solver found no signal that explains the gradient, although no defense perturbed it",
        "attack a single local step, or run a membership attack",
    )
    TOO_FEW_ENTRIES = (
        "too_few_entries",
        "too few entries are left for the search to identify the input",
        "run a membership attack, or bound ε",
    )
    TOO_MANY_RECORDS = (
        "too_many_records",
        "the upload covers more records than the attack can separate",
        "raise max_guesses, set victims.subsets=true, or run a membership attack",
    )
    WORD_ORDER = (
        "word_order",
        "no order of the words fitted the gradient",
        "bound token_f1 instead",
    )
    NO_TABULAR_PRIOR = (
        "no_tabular_prior",
        "the attack treats a table's categories as free numbers, so it is weak unless it is exact",
        "run a membership attack, or bound ε",
    )
    LOCAL_PARAMETERS = (
        "local_parameters",
        "clients keep parameters that the attack does not know",
        "run lira or rmia, or bound ε",
    )
    UNKNOWN_DRIFT = (
        "unknown_drift",
        "the federated optimizer adds a term that the attack cannot subtract",
        "audit the defense under train.optimizer=fedavg",
    )
    SINGLE_AGGREGATE = (
        "single_aggregate",
        "the attack reads each aggregate alone, though many rounds could tell clients apart",
        "audit with observer=server and without secagg, as an upper bound",
    )
    NO_GUESS = (
        "no_guess",
        "the attack returned no guess for this modality",
        "return one, or add adaptive",
    )
    ATTACK_DIVERGED = (
        "attack_diverged",
        "the attack diverged",
        "lower its step size, or use adaptive",
    )
    TRAINING_DIVERGED = ("training_diverged", "training diverged", "lower the learning rate")
    UNATTACKED_UPLOADS = (
        "unattacked_uploads",
        "some uploads were far less protected than those attacked",
        "run adaptive, and let the defense draw all its randomness from its context",
    )
    CONTROL_NOT_BROKEN = (
        "control_not_broken",
        "the attack gains too little even without a defense",
        "use a stronger attack, smaller clients or more seeds",
    )
    TOO_FEW_NONMEMBERS = (
        "too_few_nonmembers",
        "there are too few non-members to measure this false positive rate",
        "add seeds or records",
    )
    NO_UPLOAD = (
        "no_upload",
        "there was no victim or no usable upload",
        "choose victims.bands that have clients, or set victims.subsets=true",
    )
    UNSILENCED_LAYER = (
        "unsilenced_layer",
        "clients that get a model of zeros still update a layer, which blurs the victim's update",
        "run imprint, or audit without secagg as an upper bound",
    )
    NOT_RECORDED = (
        "not_recorded",
        "the attack was limited, but run directory format 1 does not record how",
        "run the scenario again",
        True,
    )
    ADAPTIVE_OPTIMIZER = (
        "adaptive_optimizer",
        "Adam hides most of the gradient's magnitudes from the attack, but is no defense",
        "audit the defense under train.local_optimizer=sgd, run lira or rmia, or bound ε",
    )


@dataclass(frozen=True)
class Limitation:
    cause: Cause
    detail: str = ""
    """The layer, tensor or defense that it concerns."""


type Limitations = tuple[Limitation, ...]


def limit_if(condition: object, cause: Cause, detail: str = "") -> Limitations:
    return (Limitation(cause, detail),) if condition else ()


def encode_limitations(limitations: Iterable[Limitation]) -> dict[str, str | bool]:
    """The columns of a row in `results.csv` or `samples.csv`."""
    unique = list(dict.fromkeys(limitations))
    return {
        "limitations": SEPARATOR.join(dict.fromkeys(item.cause for item in unique)),
        "limitation_details": SEPARATOR.join(
            f"{item.cause}={item.detail.replace(SEPARATOR, ',')}" for item in unique if item.detail
        ),
        "defense_aware": not any(item.cause.concerns_defense for item in unique),
    }


def decode_limitations(codes: object, details: object) -> Limitations:
    """From the two columns. An empty cell may be NaN."""
    code_list, detail_list = (
        cell.split(SEPARATOR) if isinstance(cell, str) and cell else [] for cell in (codes, details)
    )
    pairs = [item.split("=", 1) for item in detail_list]
    return tuple(
        Limitation(Cause(code), detail)
        for code in code_list
        for detail in [text for owner, text in pairs if owner == code] or [""]
    )
