from dataclasses import replace

import pytest
import torch

import toy
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.target.factory import build_target

MODALITIES = toy.MODALITIES | {"signal": replace(toy.MODALITIES["signal"], shape=(32, 3))}


def build_model(architecture, *forms):
    schema = Schema(tuple(MODALITIES[form] for form in forms), ("a", "b", "c"))
    return build_target(schema, ModelSettings(architecture=architecture))


@pytest.mark.parametrize(
    ("twin", "form"), [("SensorTwin", "signal"), ("ImageTwin", "pixels"), ("TextTwin", "tokens")]
)
def test_a_twin_is_described_as_the_built_in_model_describes_itself(twin, form):
    expected, actual = (
        build_model(name, form).encoders[form] for name in ("multimodal", f"twin_models:{twin}")
    )
    for field in ("unmatched", "flattens", "skips_padding", "feature_dropout"):
        assert getattr(actual, field) == pytest.approx(getattr(expected, field))
    assert bool(actual.gru) == bool(expected.gru)
    for block, reference in zip(actual.blocks, expected.blocks, strict=True):
        assert block.dropout == pytest.approx(reference.dropout)
        assert replace(block, affine=reference.affine, dropout=reference.dropout) == reference


def test_geometry_and_scaling_are_read_from_functional_calls():
    encoder = build_model("held_out_models:CausalLastState", "signal").encoders["signal"]
    first, second = encoder.blocks
    assert (first.padding_before, first.padding_after, first.window) == ((0, 5), (0, 0), (1, 2))
    assert (second.kernel, second.dilation, second.window) == ((1, 4), (1, 2), (1, 4))
    assert (first.drops_before_pooling, second.drops_before_pooling) == (True, False)
    scaling = build_model("pattern_models:StridedImage", "pixels").encoders["pixels"].scaling
    torch.testing.assert_close(scaling.scale.flatten(), 1 / torch.tensor([0.2, 0.3, 0.4]))


@pytest.mark.parametrize(
    ("name", "form", "expected"),
    [
        ("ConvRecurrent", "signal", None),
        ("GeluGru", "signal", "GELU at `features.1`"),
        ("ConvLstm", "signal", "LSTM at `rnn`"),
        ("ReversedTime", "signal", "flip in `ReversedTime`"),
        ("SkipConnection", "signal", "the branch after Conv1d at `features.0`"),
        ("SharedConvolutions", "signal", "Conv1d at `features.0`"),
        ("InitialState", "signal", "GRU at `rnn`"),
        ("PositionalText", "tokens", "GRU at `rnn`"),
    ],
)
def test_the_first_unmatched_layer_is_named(name, form, expected):
    assert build_model(f"pattern_models:{name}", form).encoders[form].unmatched == expected


def test_each_modality_gets_its_columns_of_a_shared_dense_layer():
    encoders = build_model("own_models:Mixed", "pixels", "tokens", "signal").encoders
    assert encoders["pixels"].projection.columns == slice(8, 264)
    # A mean over attention holds no word order, so no solver is missing.
    assert (encoders["tokens"].table, encoders["tokens"].unmatched) == ("words.weight", None)
