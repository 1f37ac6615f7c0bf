"""The findings of a run, as sentences. No finding states that a variant is safe."""

from fedmm_audit.printable import printable
from fedmm_audit.reporting.exchange import describe_exchange
from fedmm_audit.reporting.findings import leaks
from fedmm_audit.reporting.findings.accuracy import describe_accuracy
from fedmm_audit.reporting.findings.caveats import (
    collect_warnings,
    describe_coverage_limits,
    describe_divergence,
)
from fedmm_audit.reporting.findings.epsilon import (
    describe_audits,
    describe_guarantees,
    describe_violations,
)
from fedmm_audit.reporting.findings.inference import describe_inference
from fedmm_audit.reporting.findings.robustness import describe_robustness
from fedmm_audit.reporting.findings.speech import describe_error_rates
from fedmm_audit.reporting.summary import RunSummary
from fedmm_audit.reporting.threat import uses_subset_probes

_RECONSTRUCTION_FINDINGS = (
    leaks.describe_undefended_leaks,
    leaks.describe_defenses,
    leaks.describe_worst_cases,
    leaks.describe_unreduced_leaks,
    leaks.describe_missed_leaks,
    leaks.describe_malicious_attacks,
)
_WORST_CASE = (
    "The reconstructions below include worst-case probes: clients that were made to train on "
    "fewer records than they hold."
)


def derive_findings(summary: RunSummary) -> list[str]:
    reconstruction = summary.reconstruction
    findings = [
        *describe_violations(summary),
        *leaks.summarize_verdicts(summary),
        *describe_divergence(summary),
    ]
    findings += describe_inference(summary)
    bounds = [" ".join(describe_guarantees(summary)), *describe_audits(summary)]
    if reconstruction.attacked:
        records = [
            sentence
            for describe in _RECONSTRUCTION_FINDINGS
            for sentence in describe(reconstruction)
        ]
        if any(leak.is_inference for config in summary.configurations for leak in config.slices):
            records = [f"Reconstruction alone: {sentence}" for sentence in records]
        # With subset probes, report the guarantees before the reconstructions.
        findings += (
            [*bounds, _WORST_CASE, *records] if uses_subset_probes(summary) else records + bounds
        )
    else:
        findings += bounds
    # Paired differences take precedence over comparisons of unpaired intervals.
    paired = list(describe_error_rates(summary))
    findings += paired or describe_robustness(summary)
    # Otherwise each defense's finding already reports its cost.
    exchange = " ".join(describe_exchange(summary))
    if not (
        paired
        or (summary.attacked and summary.defended)
        or (reconstruction.attacked and not exchange)
    ):
        findings += describe_accuracy(summary)
    findings.append(exchange)
    findings += (
        " ".join(describe(summary)) for describe in (collect_warnings, describe_coverage_limits)
    )
    return [printable(sentence) for sentence in findings if sentence]
