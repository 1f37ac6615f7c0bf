"""The speed benchmark gives peers our work, and notices when their result differs."""

import runpy
from argparse import Namespace
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks" / "speed"


@pytest.fixture(scope="module")
def speed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARK_DIRECTORY)
        script = Namespace(**runpy.run_path(str(BENCHMARK_DIRECTORY / "__main__.py")))
        options = Namespace(cores=1, cache=tmp_path_factory.mktemp("cache"))
        (script.task,) = script.build_training_tasks(script.TRAININGS["clipart"], options, 2, False)
        yield script


def test_the_plain_loop_agrees_with_us_unless_it_trains_differently(speed):
    def timing(run_workload):
        return speed.Timing(0, 0, [run_workload()])

    def gap(task):
        loop = import_module("with_pytorch").build_training(task, True, True, "fused")
        return speed.check_agreement("the loop", ours, timing(loop), speed.TRAINING_TOLERANCE)

    ours = timing(import_module("ours").build_training(speed.task))
    assert gap(speed.task) < speed.TRAINING_TOLERANCE
    with pytest.raises(SystemExit, match="the loop differs"):
        gap(replace(speed.task, train=speed.task.train | {"momentum": 0.8}))


def test_the_floor_counts_each_weight_at_each_position_three_times(speed):
    row = np.array([0])
    task = replace(speed.task, rounds=[[import_module("tasks").Participation(1, [row])]])
    words = task.lengths["text"][0]
    positions = {"image.conv1": 32**2, "image.conv2": 16**2, "text.embedding": 0, "text.": words}
    positions |= {"fusion.": words + 1, "": 1}
    forward = sum(
        2 * weight.size * next(count for part, count in positions.items() if part in name)
        for name, weight in task.weights.items()
        if name.endswith("weight")
    )
    # The images themselves need no gradient.
    spared = 2 * task.weights["encoder.image.conv1.weight"].size * 32**2
    counted = import_module("floors").count_product_operations(task)
    assert counted == pytest.approx(3 * forward - spared, rel=0.01)
