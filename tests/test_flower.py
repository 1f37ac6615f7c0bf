"""The capture mod in Flower's own `ClientApp`, called in this process."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from PIL import Image

import own_models
from fedmm_audit import audit
from fedmm_audit.config.captured import CapturedSettings
from fedmm_audit.flower import make_capture_mod


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")


def send_message(app, arrays=None, *, server_round=1, partition=0, kind="train", **records):
    config = ConfigRecord({"server-round": server_round} if server_round else {})
    content = RecordDict({"arrays": ArrayRecord(arrays or [np.zeros(3)]), "config": config})
    content.update(records)
    metadata = Metadata(1, "id", 1, 77, "", "", time.time(), 60, kind)
    node_config = {} if partition is None else {"partition-id": partition}
    context = Context(1, 77, node_config, RecordDict(), {})
    return app(Message(content=content, metadata=metadata), context)


def add_one(message, context):
    arrays = message.content["arrays"].to_numpy_ndarrays()
    return Message(RecordDict({"arrays": ArrayRecord([a + 1 for a in arrays])}), reply_to=message)


def build_app(*mods, handler=add_one):
    app = ClientApp(mods=list(mods))
    for register in (app.train(), app.train("finetune"), app.evaluate()):
        register(handler)
    return app


def list_captures():
    pairs = CapturedSettings(folder="captures").find_pairs()
    return [(pair.round, pair.client) for pair in pairs]


def load_capture(name):
    with np.load(f"captures/round-1/0.{name}.npz") as file:
        return file["0"]


def test_each_training_round_of_each_client_is_saved():
    app = build_app(make_capture_mod("captures", rounds=[2, 10]))
    send_message(app, server_round=10, partition=0, kind="train.finetune")
    send_message(app, server_round=2, partition=1)
    send_message(app, server_round=2, partition=None)
    send_message(app, server_round=3, partition=0)
    send_message(app, server_round=2, partition=0, kind="evaluate")
    assert list_captures() == [(2, "1"), (2, "77"), (10, "0")]


def test_rounds_are_counted_where_the_server_sends_no_number():
    app = build_app(make_capture_mod("captures", get_client_name=lambda context: "ward.a"))
    for _ in range(2):
        send_message(app, server_round=None)
    assert list_captures() == [(1, "ward.a"), (2, "ward.a")]


def test_the_capture_is_what_leaves_the_client():
    reply = send_message(build_app(make_capture_mod("captures"), LocalDpMod(0.1, 0.1, 1, 1e-5)))
    (sent,) = reply.content["arrays"].to_numpy_ndarrays()
    assert np.array_equal(load_capture("before"), np.zeros(3))
    assert np.array_equal(load_capture("after"), sent)
    assert not np.array_equal(sent, np.ones(3))


def test_arrays_that_the_app_consumes_are_still_captured():
    def consume_arrays(message, context):
        reply = add_one(message, context)
        message.content["arrays"].clear()
        return reply

    send_message(build_app(make_capture_mod("captures"), handler=consume_arrays))
    assert np.array_equal(load_capture("before"), np.zeros(3))


def test_an_error_reply_passes_through_and_saves_nothing():
    def fail(message, context):
        return Message(Error(0, "out of memory"), reply_to=message)

    reply = send_message(build_app(make_capture_mod("captures"), handler=fail))
    assert reply.error.reason == "out of memory"
    assert not Path("captures").exists()


def test_a_reply_without_arrays_warns():
    def mask_arrays(message, context, call_next):
        reply = call_next(message, context)
        reply.content["arrays"].clear()
        return reply

    with pytest.warns(UserWarning, match="nothing was captured"):
        send_message(build_app(make_capture_mod("captures"), mask_arrays))
    assert not Path("captures").exists()


def test_several_array_records_need_a_key():
    control = ArrayRecord([np.ones(3)])
    with pytest.raises(ValueError, match="record_key"):
        send_message(build_app(make_capture_mod("captures")), control=control)
    send_message(build_app(make_capture_mod("captures", record_key="arrays")), control=control)
    assert np.array_equal(load_capture("before"), np.zeros(3))


def test_a_client_name_must_be_a_file_name():
    with pytest.raises(ValueError, match="not a file name"):
        send_message(build_app(make_capture_mod("captures")), partition="north/1")


def test_an_app_with_local_dp_ends_in_a_report():
    shutil.copy(own_models.__file__, ".")
    images = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    for row, image in enumerate(images):
        Image.fromarray(image).save(f"{row}.png")
    rows = [{"image": f"{row}.png", "label": row % 2, "client": row} for row in range(12)]
    pd.DataFrame(rows).to_csv("manifest.csv", index=False)

    def train(message, context):
        model = own_models.Small()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        row = context.node_config["partition-id"]
        inputs = {"image": torch.from_numpy(images[row, None] / np.float32(255)).movedim(3, 1)}
        torch.nn.functional.cross_entropy(model(inputs), torch.tensor([row % 2])).backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        return Message(RecordDict({"arrays": ArrayRecord(model.state_dict())}), reply_to=message)

    app = build_app(make_capture_mod("captures"), LocalDpMod(0.01, 0.01, 8, 1e-5), handler=train)
    torch.manual_seed(0)
    for server_round in (1, 4):
        send_message(app, own_models.Small().state_dict(), server_round=server_round, partition=3)

    deviation = 0.01 * math.sqrt(2 * math.log(1.25 / 1e-5)) / 8
    settings = {
        "data": {"name": "manifest.csv", "image_size": 8},
        "captured.folder": "captures",
        "model.architecture": "own_models:Small",
        "defense": [
            {"name": "clipping", "clip": 0.01},
            {"name": "gaussian", "deviation": deviation},
        ],
        "attacks": [{"name": "adaptive", "steps": 40, "prior_steps": 0}],
        "workers": 1,
    }
    result = audit("captured_update", settings)
    assert result.report.is_file()
    scores = result.table.query("metric == 'psnr'").pivot(index="round", columns="variant")["value"]
    assert scores.index.tolist() == [1, 4]
    assert (scores.pop("none") > scores.squeeze(axis=1) + 2).all()
