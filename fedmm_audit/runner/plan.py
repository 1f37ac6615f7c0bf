"""The jobs of an audit and their cache keys. A key covers everything that decides a result."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from time import process_time
from typing import Any

from fedmm_audit.cache import Cache, compute_digest, file_digest, source_digest_without
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.captured import Pair
from fedmm_audit.config.defenses import CommandSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.plugins import plugin_files
from fedmm_audit.config.variants import Variant
from fedmm_audit.config.victims import VictimSettings
from fedmm_audit.data.fine_tuning import PretrainedModel
from fedmm_audit.data.records import Dataset
from fedmm_audit.jobs import Job
from fedmm_audit.jobs.node_info import get_library_versions

RESULT, CONFIDENCES, RELEASED = "result.json", "confidences.npy", "released.safetensors"
CENSUS = "census.npz"
_RUNNER = "fedmm_audit.runner"
ATTACKERS_SEED = 2**62
"""Where the seeds of the attacker's own trainings start, so that none is a victim's."""


def state_file(round_number: int) -> str:
    return f"round-{round_number}.safetensors"


def write_result(output_directory: Path, result: dict[str, Any]) -> None:
    (output_directory / RESULT).write_text(json.dumps(result))


def make_job(compute_result: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    """Wrap a function as a job that stores its result and its CPU time."""

    def run_job(output_directory: Path, *arguments: Any) -> None:
        start_time = process_time()
        result = compute_result(*arguments)
        write_result(output_directory, result | {"seconds": process_time() - start_time})

    return run_job


@dataclass(frozen=True)
class Planner:
    cache: Cache
    device: str
    """Its type. Another type rounds differently."""
    files: dict[Path, str] = field(default_factory=dict)
    """The user's files that the jobs so far read, each hashed once."""
    _plugins: dict[tuple[str, ...], str] = field(default_factory=dict)

    def plan_check(
        self, variant: Variant, data: Dataset, seed: int, other_sizes: Collection[int] = ()
    ) -> Job:
        """`other_sizes` are record counts that clients train on, besides those in `data`."""
        sizes = sorted({*other_sizes, *map(len, data.clients)})
        key = self._compute_training_key("check", variant.setup, data, seed, sizes)
        function = f"{_RUNNER}.train_job:check_setup"
        arguments = (variant.setup, data, seed, sizes)
        return Job("checks", key, f"Variant {variant.name!r}", function, arguments)

    def plan_training(self, variant: Variant, data: Dataset, seed: int, attacked: list[int]) -> Job:
        key = self._compute_training_key("train", variant.setup, data, seed, attacked)
        family, function = f"Training {variant.name!r}", f"{_RUNNER}.train_job:train"
        seed_label = f"seed {seed}" if seed < ATTACKERS_SEED else f"shadow {seed - ATTACKERS_SEED}"
        arguments = (variant.setup, data, seed, attacked)
        return Job("trainings", key, f"{family}, {seed_label}", function, arguments, family=family)

    def plan_prior_fitting(self, attack: Attack, data: Dataset) -> Job:
        key = self._compute_attack_key("priors", attack, data.digest)
        title = f"Preparing the attack {attack.label!r}"
        function = f"{_RUNNER}.attack_job:fit_priors"
        return Job("studies", key, title, function, (attack, data), family=title)

    def plan_screening(self, variant: Variant, training: Job, victims: VictimSettings) -> Job:
        _, data, seed, _ = training.arguments
        key = compute_digest("worst cases", training.key, variant.setup.observer, victims.plain())
        family = f"Screening the uploads of {variant.name!r}"
        function = f"{_RUNNER}.worst_case_job:find_uploads"
        arguments = (variant.setup, data, seed, victims)
        title = f"{family}, seed {seed}"
        return Job("screenings", key, title, function, arguments, (training,), family)

    def plan_attack(
        self, variant: Variant, attack: Attack, data: Dataset, inputs: list[Job], *extra: object
    ) -> Job:
        """The first of `inputs` is the attacked training or its screening, and gives the seed."""
        is_screened = inputs[0].kind == "screenings"
        module = "attack" if attack.goal == "reconstruction" else attack.goal
        function = f"{_RUNNER}.{'worst_case' if is_screened else module}_job:run_attack"
        seed, input_keys = inputs[0].arguments[2], [job.key for job in inputs]
        key = self._compute_attack_key(
            function, attack, input_keys, data.digest, variant.setup.observer, repr(extra)
        )
        target = "the worst cases of " * is_screened + repr(variant.name)
        family = f"The attack {attack.label!r} on {target}"
        arguments = (variant.setup, data, seed, attack, *extra)
        title = f"{family}, seed {seed}"
        return Job("attacks", key, title, function, arguments, tuple(inputs), family)

    def plan_captured_check(self, variant: Variant, data: Dataset, pair: Pair) -> Job:
        files = [pair.client, pair.round, self._digest_files([pair.before, pair.after])]
        key = self._compute_training_key("captured", variant.setup, data, files)
        function = f"{_RUNNER}.captured_job:check_update"
        arguments = (variant.setup, data, pair)
        return Job("checks", key, f"The update {pair.after.name}", function, arguments)

    def plan_captured_attack(self, check: Job, seed: int, attack: Attack) -> Job:
        setup, data, pair = check.arguments
        key = self._compute_attack_key("attack", attack, check.key, seed)
        title = f"The attack {attack.label!r} on {pair.after.name}"
        function = f"{_RUNNER}.captured_job:attack_update"
        inputs = (self.plan_prior_fitting(attack, data),)
        return Job(
            "attacks", key, title, function, (setup, data, seed, pair, attack), inputs, title
        )

    def read_result(self, job: Job) -> dict[str, Any]:
        return json.loads((self.cache.get_path(job.kind, job.key) / RESULT).read_text())

    def attack_version(self, attack: Attack) -> str:
        """Changes with the attack's settings, its declared version, and a plug-in's source."""
        return compute_digest(self._describe_attack(attack), attack.output_version)[:12]

    def _compute_training_key(
        self, kind: str, setup: ExperimentConfig, data: Dataset, *rest: object
    ) -> str:
        # The data's content stands for its settings, and the observer changes no weight.
        settings = {k: v for k, v in setup.plain().items() if k not in ("data", "observer")}
        defenses = (defense.name for defense in setup.defense)
        plugins = self._digest_plugins(setup.model.architecture, setup.model.fusion, *defenses)
        files = [f for p in setup.defense if isinstance(p, CommandSettings) for f in p.files]
        files += [setup.model.checkpoint] if setup.model.checkpoint else []
        files += PretrainedModel(setup.model.pretrained).files if setup.model.pretrained else []
        code = source_digest_without("attacks", "reporting"), get_library_versions(), self.device
        return compute_digest(
            kind, settings, data.digest, rest, plugins, self._digest_files(files), code
        )

    def _compute_attack_key(self, kind: str, attack: Attack, *rest: object) -> str:
        code = source_digest_without("reporting"), get_library_versions(), self.device
        return compute_digest(kind, self._describe_attack(attack), rest, code)

    def _describe_attack(self, attack: Attack) -> dict[str, Any]:
        settings = {k: v for k, v in attack.plain().items() if k not in ("label", "bands")}
        return settings | {"source": self._digest_plugins(attack.name)}

    def _digest_plugins(self, *names: str) -> str:
        """A hash of the plug-ins among them; empty if there is none."""
        if names not in self._plugins:
            files = plugin_files(list(names))
            self._plugins[names] = compute_digest(self._digest_files(files)) if files else ""
        return self._plugins[names]

    def _digest_files(self, files: list[Path]) -> list[str]:
        self.files.update({file: file_digest(file) for file in files if file not in self.files})
        return [self.files[file] for file in files]
