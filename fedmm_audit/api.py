"""The Python entry points."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmm_audit.cache import Cache
from fedmm_audit.config.policy import load_policy
from fedmm_audit.config.scenario import Scenario, load_scenario
from fedmm_audit.config.training import PYTHON_MODULE
from fedmm_audit.config.variants import DATA_FRAME, PYTHON_DATASETS
from fedmm_audit.errors import InputError
from fedmm_audit.output_directory import choose_output_directory, create_default_directory
from fedmm_audit.printable import printable

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn
    from torch.utils.data import Dataset

    from fedmm_audit.objects.arguments import PythonObjects
    from fedmm_audit.reporting.gate.gating import Gate
    from fedmm_audit.reporting.report import Report

_CAPTURED_CLIENT = "private_dataset"


@dataclass(frozen=True, repr=False)
class AuditResult:
    folder: Path
    table: pd.DataFrame
    """The content of `results.csv`."""
    findings: list[str]
    """What the results show, in plain sentences."""
    exit_status: int = 0
    """1 if a rule of the gate failed, or else 3 if one was inconclusive."""
    gate_summary: str = ""
    """Each rule's outcome, as the command prints it."""
    recommended: list[str] = field(default_factory=list)
    """The `configuration` of the cheapest variant that meets the policy, for each task with one."""
    _html: str = ""

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def __repr__(self) -> str:
        parts = ("\n".join(self.findings), self.gate_summary, f"Report: {self.report}")
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        """The report's first page, main figures and findings. They hold no record."""
        return self._html


def audit(
    scenario: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    model: nn.Module | None = None,
    client_datasets: Sequence[Dataset] | None = None,
    test_dataset: Dataset | None = None,
    aux_dataset: Dataset | None = None,
    loss_function: Callable | None = None,
    tokenizer: Any = None,
    modalities: Mapping[str, str] | None = None,
    progress: bool = False,
) -> AuditResult:
    """Run a scenario, given by name, path or as a dict, and write its report.

    `overrides` has the command line's keys, and `data` may be a manifest as a DataFrame. `model`
    replaces the scenario's architecture and is not modified. `client_datasets`, one for each
    client, replace its data. Raises `InputError` for unusable settings or data, and `RunError` if
    training or an attack crashes.
    """
    if loss_function is not None and model is None:
        raise InputError("loss_function needs model.")
    clients = None
    if client_datasets is None:
        if any(x is not None for x in (test_dataset, aux_dataset, tokenizer, modalities)):
            raise InputError(
                "test_dataset, aux_dataset, tokenizer and modalities need client_datasets."
            )
        if model is None:
            return _run_audit(scenario, overrides, None, progress)
    elif not (isinstance(client_datasets, list | tuple) and client_datasets):
        raise InputError("client_datasets must be a list with one Dataset for each client.")
    elif test_dataset is None:
        raise InputError("client_datasets needs test_dataset: held-out records to measure utility.")
    else:
        clients = {f"client_datasets[{i}]": dataset for i, dataset in enumerate(client_datasets)}

    from fedmm_audit.objects.arguments import PythonObjects

    objects = PythonObjects(
        model, clients, test_dataset, aux_dataset, loss_function, tokenizer, modalities
    )
    return _run_audit(scenario, overrides, objects, progress)


def audit_update(
    model: nn.Module,
    before: Mapping[str, Any] | Sequence | str | Path,
    after: Mapping[str, Any] | Sequence | str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    private_dataset: Dataset | None = None,
    aux_dataset: Dataset | None = None,
    loss_function: Callable | None = None,
    tokenizer: Any = None,
    modalities: Mapping[str, str] | None = None,
    progress: bool = False,
) -> AuditResult:
    """Attack one real client's round, as the scenario `captured_update` does.

    `before` and `after` are state_dicts, lists of arrays, or paths. `overrides` describes the
    client's training. `private_dataset` holds its records, which no attack receives.
    """
    from fedmm_audit.objects.arguments import PythonObjects

    if model is None:
        raise InputError("audit_update needs the model that `before` and `after` belong to.")
    clients = {} if private_dataset is None else {_CAPTURED_CLIENT: private_dataset}
    objects = PythonObjects(model, clients, None, aux_dataset, loss_function, tokenizer, modalities)
    settings = dict(overrides or {}) | {"captured.client": _CAPTURED_CLIENT}
    cache = Cache.from_root(Path(settings["cache"]) if settings.get("cache") else None)
    for name, weights in (("before", before), ("after", after)):
        settings[f"captured.{name}"] = objects.store_weights(weights, name, cache)
    return _run_audit("captured_update", settings, objects, progress)


def _load_with_objects(
    scenario: str | Path | Mapping[str, Any],
    overrides: dict[str, Any],
    objects: PythonObjects | None,
) -> Scenario:
    """Placeholders stand for `objects` in the settings, and are refused without them."""
    has_model = objects is not None and objects.model is not None
    has_datasets = objects is not None and objects.clients is not None
    if has_datasets:
        if not isinstance(overrides.get("data", {}), Mapping):
            raise InputError("Pass either datasets or `data`, not both.")
        overrides = overrides | {"data.name": PYTHON_DATASETS}
    if has_model:
        overrides = overrides | {"model.architecture": PYTHON_MODULE}
    loaded = load_scenario(scenario, overrides)
    setups = [variant.setup for variant in loaded.variants]
    if not has_datasets and any(setup.data.name == PYTHON_DATASETS for setup in setups):
        raise InputError(
            "These settings were run on Python datasets. Pass them to audit() or audit_update() "
            "again, or name a file as `data`."
        )
    if not has_model and any(setup.model.architecture == PYTHON_MODULE for setup in setups):
        raise InputError(
            "These settings were run on a Python module. Pass it to audit() as `model` again, or "
            "set model.architecture."
        )
    if objects is None or not has_datasets:
        return loaded
    if any(setup.model.pretrained or setup.model.speech for setup in setups):
        raise InputError(
            "model.pretrained and model.speech preprocess raw files. With datasets, pass the "
            "module as `model`."
        )
    if objects.aux_dataset is None and (loaded.plan.attacks or loaded.plan.tune):
        raise InputError(
            "Attacks, their baselines and tuning need aux_dataset: public records like the "
            "clients', which no client holds."
        )
    if not objects.clients and not all(s.captured and s.captured.records for s in setups):
        raise InputError(
            "Scores need private_dataset, the records that the client trained on. To look at "
            "reconstructions without scores, set captured.records and report.examples=true."
        )
    return loaded


def _run_audit(
    scenario: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    objects: PythonObjects | None,
    progress: bool,
) -> AuditResult:
    overrides, table = dict(overrides or {}), None
    if hasattr(overrides.get("data"), "iloc"):
        table, overrides["data"] = overrides["data"], DATA_FRAME
    loaded = _load_with_objects(scenario, overrides, objects)
    if table is None and any(v.setup.data.name == DATA_FRAME for v in loaded.variants):
        raise InputError("These settings were run on a DataFrame. Pass it, or a file, as `data`.")
    name = "audit" if isinstance(scenario, Mapping) else Path(scenario).stem
    execution = loaded.execution
    folder = choose_output_directory(execution.out, name, loaded.resolved, bool(execution.gate))
    gate = _load_gate(
        execution.gate, [(variant.label, variant.swept) for variant in loaded.variants]
    )
    if (
        gate
        and gate.policy.baseline
        and gate.policy.baseline.expanduser().resolve() == folder.resolve()
    ):
        raise InputError(f"out={folder} is the policy's baseline, which this run would replace.")

    from fedmm_audit.jobs import Workers
    from fedmm_audit.progress import Display

    with Workers(execution, Display(progress)) as workers:
        # Imported while the workers start.
        from fedmm_audit.reporting.gate.evaluation import MAX_EVALUATIONS
        from fedmm_audit.reporting.publish import publish_run
        from fedmm_audit.runner.stages import Runner

        if objects:
            variants, corpus = objects.convert(loaded.variants, workers.cache)
            loaded = replace(loaded, variants=variants)
            table = corpus or table
        runner = Runner(workers, table)
        run = runner.run(loaded)
        for _ in range(MAX_EVALUATIONS - 1):
            if not (gate and gate.needs_more_seeds(run)):
                break
            loaded = loaded.with_twice_the_seeds()
            run = runner.run(loaded)
    if execution.out is None:
        folder = create_default_directory(folder)
    return _build_result(folder, publish_run(run, folder, gate))


def redraw(folder: str | Path, gate: str | Path | None = None) -> AuditResult:
    """Make a finished run's report again from its tables, and judge it by a policy if given."""
    policy = None if gate is None else load_policy(Path(gate))

    from fedmm_audit.reporting.publish import republish_run

    folder = Path(folder).expanduser().absolute()
    return _build_result(folder, republish_run(folder, policy))


def _load_gate(path: Path | None, variants: list[tuple[str, dict]]) -> Gate | None:
    if path is None:
        return None
    policy = load_policy(path)

    from fedmm_audit.reporting.gate.gating import Gate

    return Gate(policy, variants)


def _build_result(folder: Path, report: Report) -> AuditResult:
    from fedmm_audit.reporting.gate.outputs import format_gate_result

    gate_result, choice = report.gate_result, report.selection
    return AuditResult(
        folder,
        report.table,
        report.findings,
        gate_result.exit_status if gate_result else 0,
        "\n".join([format_gate_result(gate_result), *map(printable, choice.sentences)])
        if gate_result
        else "",
        [variant.name for variant in choice.cheapest],
        report.notebook,
    )
