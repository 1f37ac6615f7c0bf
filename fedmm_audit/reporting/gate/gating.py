"""A validated policy and its baseline run."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fedmm_audit.config.policy import Policy
from fedmm_audit.errors import InputError
from fedmm_audit.reporting.gate.evaluation import GateResult, evaluate_policy
from fedmm_audit.reporting.gate.matching import validate_rules
from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.storage import read_run, write_run
from fedmm_audit.reporting.summary import RunSummary, summarize_run


class Gate:
    def __init__(self, policy: Policy, variants: list[tuple[str, dict]]) -> None:
        """`variants` holds each one's label and swept values."""
        labels, swept = zip(*variants, strict=True)
        validate_rules(policy, labels, (key for values in swept for key in values))
        self.policy = policy
        self.baseline_run = read_run(policy.baseline.expanduser()) if policy.baseline else None

    def needs_more_seeds(self, run: Run) -> bool:
        # Round-trip through the files, so that each evaluation matches `from=DIR`.
        with TemporaryDirectory() as directory:
            write_run(run, Path(directory))
            try:
                return self.evaluate_run(summarize_run(read_run(Path(directory)))).needs_more_seeds
            except InputError:
                return False  # it is raised again, once the run is saved

    def evaluate_run(self, summary: RunSummary) -> GateResult:
        return evaluate_policy(self.policy, summary, self.baseline_run)
