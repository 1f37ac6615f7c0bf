"""Significance tests of each variant's word error rate against the first variant's."""

from fedmm_audit.reporting.samples import select_samples
from fedmm_audit.reporting.summary import Configuration, RunSummary
from fedmm_audit.scoring.costs import cost_interval
from fedmm_audit.scoring.intervals import LEVEL

BETTER, WORSE, NOT_SIGNIFICANT = "better", "worse", "may be chance"


def classify_wer_changes(summary: RunSummary) -> dict[Configuration, str]:
    """A difference is significant if its Bonferroni-corrected paired interval excludes 0. One seed
    gives no between-run variance, so it is never significant."""
    rows = {
        config: row for config in summary.configurations if (row := config.get_cost("wer_change"))
    }
    verdicts = dict.fromkeys(rows, NOT_SIGNIFICANT)
    for config, row in rows.items():
        samples = select_samples(summary.run, row).to_dict("records")
        _, low, high = cost_interval(samples, 1 - (1 - LEVEL) / len(rows))
        if len(samples) > 1 and (low > 0 or high < 0):
            verdicts[config] = WORSE if low > 0 else BETTER
    return verdicts
