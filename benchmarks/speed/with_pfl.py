"""Federated training in pfl's simulator."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from plain import PlainClassifier
from tasks import Participation, Training, Workload
from torch import Tensor
from with_pytorch import build_client_optimizer, build_server_optimizer


class _Unmeasured(PlainClassifier):
    loss = PlainClassifier.compute_loss  # the name that pfl calls

    def metrics(self, *batch: Tensor) -> dict:
        """pfl always evaluates in its first round, which no other contender pays for."""
        return {}


class _User(Dataset):
    def __init__(self, model: PlainClassifier, participation: Participation) -> None:
        super().__init__(())
        self.model, self.participation = model, participation

    def __len__(self) -> int:
        return self.participation.size

    def iter(self, batch_size: int | None) -> Iterator[list[Tensor]]:
        return map(self.model.build_batch, self.participation.batches)


def build_training(task: Training, channels_last: bool, onednn: bool, step: str) -> Workload:
    torch.backends.mkldnn.enabled = onednn
    module, settings = _Unmeasured(task, channels_last), task.train
    model = PyTorchModel(
        module,
        partial(build_client_optimizer, task, step),
        build_server_optimizer(task, step, module.parameters()),
    )
    users = FederatedDataset(partial(_User, module), chain(*task.rounds).__next__)
    weighting = {"size": [WeightByDatapoints()], "uniform": []}[settings["weighting"]]
    rounds = len(task.rounds)

    def run_workload() -> np.ndarray:
        FederatedAveraging().run(
            NNAlgorithmParams(rounds, rounds, len(task.rounds[0]), val_cohort_size=None),
            SimulatedBackend(users, None, weighting),
            model,
            NNTrainHyperParams(
                local_batch_size=settings["batch_size"],
                local_num_epochs=1,
                local_learning_rate=settings["lr"],
                local_max_grad_norm=settings["max_grad_norm"],
            ),
            send_metrics_to_platform=False,
        )
        return module.compute_update()

    return run_workload
