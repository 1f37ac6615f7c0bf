"""Formatting of names, numbers and lists for all outputs."""

import re
from collections.abc import Iterable
from math import ceil, isfinite, isinf, isnan

from fedmm_audit.data.attributes import LABEL_MIX
from fedmm_audit.data.records import LABELS
from fedmm_audit.limitations import Limitations
from fedmm_audit.reporting.run import ALL_CLIENTS, WORST_CASE_ROUND

_METRIC_NAMES = {
    "macro_f1": "macro-F1",
    "uar": "UAR",
    "auc": "AUC",
    "rmse": "RMSE",
    "r2": "R²",
    "wer": "WER",
    "cer": "CER",
    "wer_change": "change in WER",
    "cer_change": "change in CER",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "snr": "SNR",
    "token_f1": "token F1",
    "reidentification": "re-identification",
    "worst_tenth_accuracy": "accuracy of the worst tenth of clients",
    "rouge_l": "ROUGE-L",
    "tpr_at_1pct_fpr": "TPR at 1% FPR",
    "tpr_at_0.1pct_fpr": "TPR at 0.1% FPR",
    "worst_client_auc": "worst client's AUC",
    "row_match": "share of whole rows recovered",
    "leaked_share": "share of victims leaked",
}
METRIC_DESCRIPTIONS = {
    "psnr": "PSNR says how close an image is: above about 30 dB it looks like the original.",
    "snr": "SNR says how close a signal or feature is: 0 dB is no better than all zeros.",
    "token_f1": "Token F1 is 1 when exactly the right set of words is recovered.",
    "cell_accuracy": (
        "Cell accuracy is the share of a table's cells recovered: the same category, or a number "
        "within 0.319 standard deviations."
    ),
    "label_overlap": "Label overlap is the share of labels recovered.",
    "tpr_at_1pct_fpr": (
        "TPR at 1% FPR is the share of members that an attack picks out while it wrongly accuses "
        "one non-member in a hundred. An AUC of 0.5 is chance."
    ),
}
_DECIBEL_METRICS = ("psnr", "snr")
_OBSERVERS = {
    "server": "the server",
    "aggregate": "those who see only aggregates",
    "model": "those who see released models, not the server",
}
_BASELINES = dict.fromkeys(("wer", "cer", "rmse", "r2"), "best constant prediction")


def format_metric(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def get_baseline_name(metric: str) -> str:
    """The name of the baseline predictor for the task metric."""
    return _BASELINES.get(metric, "majority class")


def format_modality(modality: str) -> str:
    if modality == LABEL_MIX:
        return "each client's label distribution"
    if modality.startswith("attr_"):
        return f"the attribute {modality.removeprefix('attr_')}"
    modality = re.sub("^((?:un)?labelled)_", r"\1 ", modality)
    return "labels" if modality == LABELS else re.sub("_(?=membership$)", " ", modality)


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def truncate_middle(text: str, max_items: int) -> str:
    """Remove the middle of `text`, since swept values are at its end."""
    if len(text) <= max_items:
        return text
    return f"{text[: max_items // 3]}…{text[len(text) - 2 * max_items // 3 :]}"


def get_unit(metric: str) -> str:
    return " dB" if metric in _DECIBEL_METRICS else ""


def format_number(value: float, metric: str, sign: str = "") -> str:
    digits = (
        1
        if metric in _DECIBEL_METRICS
        else 3
        if metric.startswith(("tpr_", "wer", "cer", "rmse"))
        else 2
    )
    return f"{value:{sign}z.{digits}f}".replace("-", "−")


def format_score(value: float, metric: str, sign: str = "") -> str:
    return format_number(value, metric, sign) + get_unit(metric)


def format_interval(low: float, high: float, metric: str) -> str:
    if not (isfinite(low) and isfinite(high)):
        return "no interval"
    return f"{format_number(low, metric)} to {format_number(high, metric)}"


def format_range(values: Iterable[float], metric: str) -> str:
    ordered = sorted(values)
    return " to ".join(
        dict.fromkeys(format_number(end, metric) for end in (ordered[0], ordered[-1]))
    )


def format_scalar(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100."""
    if isnan(value) or isinf(value):
        return "" if isnan(value) else "∞" if value > 0 else "−∞"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def format_epsilon(value: float) -> str:
    """Round up, since a smaller ε would overstate the guarantee."""
    return f"{ceil(round(100 * value, 6)) / 100:g}" if isfinite(value) else "∞"


def format_epsilon_scope(unit: str, delta: float, observer: str) -> str:
    return f"per {unit} at δ = {delta:g}, against {_OBSERVERS.get(observer, observer)}"


def format_bytes(count: float) -> str:
    scale, unit = next(
        (pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0]), (1, "B")
    )
    return f"{format_scalar(count / scale)} {unit}"


def format_duration(seconds: float) -> str:
    return f"{format_scalar(seconds)} s" if seconds >= 1 else f"{format_scalar(1000 * seconds)} ms"


def format_count(count: float, noun: str) -> str:
    return f"{format_scalar(count)} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object], max_items: int = 99) -> str:
    """`a, b and c` without duplicates, or `a, b and 7 more` beyond `max_items`."""
    names = list(dict.fromkeys(map(str, items)))
    if len(names) > max_items + 1:
        names = [*names[:max_items], f"{len(names) - max_items} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def format_clients(*bands: str) -> str:
    if set(bands) == {ALL_CLIENTS}:
        return "clients of every size"
    return f"clients with {format_list(bands)} record{'' if set(bands) == {'1'} else 's'}"


def format_round_band(round_number: int, band: str) -> str:
    return f"{describe_rounds([round_number])}, {format_clients(band)}"


def describe_rounds(numbers: Iterable[int]) -> str:
    return format_list(
        "worst-case uploads" if n == WORST_CASE_ROUND else f"round {n}" for n in numbers
    )


def describe_limitations(limitations: Limitations) -> str:
    """Each distinct cause, with its details and remedy."""
    parts = []
    for cause in dict.fromkeys(item.cause for item in limitations):
        details = format_list(
            (i.detail for i in limitations if i.cause == cause and i.detail), max_items=2
        )
        parts.append(
            f"{cause.description}{f' ({details})' * bool(details)}; remedy: {cause.remedy}"
        )
    return ". Also, ".join(parts)
