"""Datasets, modules and losses, converted as an audit converts them but without workers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedmm_audit import InputError
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.objects.arguments import PythonObjects
from fedmm_audit.scoring.decoys import Decoys
from fedmm_audit.target.factory import build_target

COUNT = 24
CLASSES = torch.arange(COUNT) % 3
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@pytest.fixture
def convert(cache):
    def convert_objects(module, dataset, loss=None, tokenizer=None, modalities=None):
        scenario = load_scenario({"data": "PythonDatasets", "model.architecture": "PythonModule"})
        clients = {"client_datasets[0]": dataset}
        objects = PythonObjects(module, clients, dataset, dataset, loss, tokenizer, modalities)
        (variant,), corpus = objects.convert(scenario.variants, cache)
        data = prepare(variant.setup.data, cache, table=corpus)
        return data, build_target(data.schema, variant.setup.model)

    return convert_objects


def assert_same_gradient(data, target, module, loss):
    """`loss` is the owner's, on the whole client."""
    expected = torch.autograd.grad(loss, [p for p in module.parameters() if p.requires_grad])
    gradient = target.compute_mean_gradients(
        target.initial_weights[None], data.open(), [data.clients[0]], [np.random.default_rng(0)]
    )
    torch.testing.assert_close(
        gradient[0], torch.cat([x.flatten() for x in expected]), rtol=1e-3, atol=1e-5
    )


def make_convnet():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 4 * 6, 3))


@pytest.mark.parametrize(
    "normalize", [lambda x: (x - MEAN) / STD, lambda x: 2 * x - 1, lambda x: 255 * x]
)
def test_normalized_images_are_stored_as_the_raw_ones(convert, normalize):
    pixels, module = torch.randint(256, (COUNT, 3, 8, 12)) / 255, make_convnet()
    raw, _ = convert(module, TensorDataset(pixels, CLASSES))
    images = normalize(pixels)
    data, target = convert(module, TensorDataset(images, CLASSES), nn.CrossEntropyLoss())
    assert data.digest == raw.digest
    assert not [caution for caution in data.cautions if "normalization" in caution]
    assert target.program
    assert_same_gradient(data, target, module, functional.cross_entropy(module(images), CLASSES))


def test_images_of_low_contrast_keep_their_scale(convert):
    pixels = torch.randint(60, 180, (COUNT, 3, 8, 12)) / 255
    dataset = TensorDataset((pixels - MEAN) / STD, CLASSES)
    data, _ = convert(make_convnet(), dataset)
    assert np.allclose(data.open().values["image"][:COUNT], pixels - 60 / 255, atol=1e-6)
    assert any("normalization of image is estimated" in caution for caution in data.cautions)

    normalization = SimpleNamespace(mean=MEAN.flatten().tolist(), std=STD.flatten().tolist())
    dataset.transform = SimpleNamespace(transforms=[object(), normalization])
    data, _ = convert(make_convnet(), Subset(dataset, range(COUNT)))
    assert np.array_equal(data.open().values["image"][:COUNT], pixels)


@pytest.mark.parametrize(
    ("shape", "declared", "name", "stored_shape"),
    [
        ((5,), None, "tabular", (5,)),
        ((16,), "image", "image", (1, 4, 4)),
        ((4, 6), "image", "image", (1, 4, 6)),
        ((4, 6, 3), None, "image", (3, 4, 6)),
        ((2, 9), None, "signal", (9, 2)),
        ((9, 2), None, "signal", (9, 2)),
        ((1, 9), "audio", "audio", (9, 1)),
        ((2, 3, 4, 4), "video", "video", (2, 48)),
    ],
)
def test_the_module_receives_its_owners_layout(convert, shape, declared, name, stored_shape):
    inputs = 3 * torch.randn(COUNT, *shape) + 1
    module = nn.Sequential(nn.Flatten(), nn.Linear(inputs[0].numel(), 3))
    modalities = declared and {"x": declared}
    data, target = convert(module, TensorDataset(inputs, CLASSES), modalities=modalities)
    assert [(m.name, m.shape) for m in data.schema.modalities] == [(name, stored_shape)]
    assert_same_gradient(data, target, module, functional.cross_entropy(module(inputs), CLASSES))


class TextAndTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 4, padding_idx=1)
        self.output = nn.Linear(4 + 2, 3)

    def forward(self, input_ids, attention_mask, features):
        mask = attention_mask[..., None]
        text = (self.embedding(input_ids) * mask).sum(1) / mask.sum(1)
        return {"logits": self.output(torch.cat((text, features), 1))}


def make_tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<s>": 0, "<pad>": 1} | {f"word{index}": index for index in range(2, 12)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", pad_token="<pad>")


@pytest.mark.parametrize(("has_tokenizer", "token"), [(True, "word5"), (False, "5")])
def test_dicts_with_texts_of_unequal_lengths(convert, has_tokenizer, token):
    texts = [[0, *torch.randint(2, 12, (1 + index % 4,)).tolist()] for index in range(COUNT)]
    features, module = torch.randn(COUNT, 2), TextAndTable()
    dataset = [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "features": row, "labels": label}
        for ids, row, label in zip(texts, features, CLASSES.tolist(), strict=True)
    ]
    data, target = convert(module, dataset, tokenizer=make_tokenizer() if has_tokenizer else None)
    assert data.schema.modalities[0].vocabulary[5] == token
    padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), True, padding_value=1)
    logits = module(padded, padded != 1, features)["logits"]
    assert_same_gradient(data, target, module, functional.cross_entropy(logits, CLASSES))


def compute_masked_loss(logits, labels):
    return functional.cross_entropy(logits[labels >= 0], labels[labels >= 0]) * 2


BINARY = (CLASSES > 0).float()


@pytest.mark.parametrize(
    ("width", "labels", "loss", "is_default"),
    [
        (3, CLASSES, functional.cross_entropy, True),
        (3, CLASSES, nn.CrossEntropyLoss(label_smoothing=0.1), False),
        (3, CLASSES, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction="none"), False),
        (3, CLASSES, compute_masked_loss, False),
        (3, (torch.rand(COUNT, 3) > 0.5).float(), nn.BCEWithLogitsLoss(), True),
        (1, BINARY[:, None], nn.BCEWithLogitsLoss(), True),
        (1, BINARY[:, None], nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), False),
        (1, BINARY, lambda x, y: functional.binary_cross_entropy_with_logits(x.squeeze(), y), True),
        (1, BINARY[:, None], nn.BCELoss(), True),
        (1, torch.randn(COUNT, 1), nn.MSELoss(), True),
        (1, BINARY[:, None], nn.HuberLoss(), False),
    ],
)
def test_losses_give_their_owners_gradient(convert, width, labels, loss, is_default):
    inputs = torch.randn(COUNT, 5)
    module = nn.Sequential(nn.Linear(5, width), *[nn.Sigmoid()] * isinstance(loss, nn.BCELoss))
    data, target = convert(module, TensorDataset(inputs, labels), loss)
    assert (target.function.definition.loss is None) == is_default
    assert_same_gradient(data, target, module, loss(module(inputs), labels).mean())


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), "not the mean of a loss for each record"),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), 'reduction="none"'),
        (lambda logits: logits.mean(), "must take logits of shape"),
    ],
)
def test_losses_without_a_value_for_each_record_are_refused(convert, loss, message):
    with pytest.raises(InputError, match=message):
        convert(nn.Linear(5, 3), TensorDataset(torch.randn(COUNT, 5), CLASSES), loss)


ROW = torch.zeros(5)


@pytest.mark.parametrize(
    ("last_item", "message"),
    [
        ((ROW, ROW, 0), r"\[0\]\[6\] must be \(inputs, label\).*tuple of 3"),
        (("secret", 0), r"\[6\]: the input must be a tensor or a number, not str\."),
        ((ROW / 0, 0), r"\[6\]: the input is empty, or holds NaN"),
        ((ROW[:4], 0), r"\[6\]: the input has shape \(4,\), but \(5,\)"),
        (({"x": ROW}, 0), r"\[6\] has the inputs \['x'\]"),
        ((ROW, 3), r"\[6\]: the label must be a class index from 0 to 2"),
        ((ROW, -100), r"\[6\]: the label must be a class index"),
    ],
)
def test_bad_items_are_located(convert, last_item, message):
    with pytest.raises(InputError, match=message):
        convert(nn.Linear(5, 3), [(ROW, 0)] * 6 + [last_item])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (DataLoader([(ROW, 0)]), "Pass its `dataset`"),
        ([], "is empty"),
        ([(torch.zeros(5, 5), 0)] * 6, "is ambiguous"),
        ([(ROW[:4], 0)] * 6, r"model\(tensor\) fails on a batch"),
    ],
)
def test_bad_datasets_are_refused(convert, dataset, message):
    with pytest.raises(InputError, match=message):
        convert(nn.Linear(5, 3), dataset)


def test_a_third_of_the_auxiliary_records_are_decoys_that_attacks_never_get(convert):
    data, _ = convert(nn.Linear(5, 3), TensorDataset(torch.randn(COUNT, 5), CLASSES))
    assert (len(data.aux), len(data.decoys)) == (16, 8)
    assert not np.isin(data.decoys, [*data.aux, *data.test, *data.clients[0]]).any()
    rows, _ = Decoys(data, data.open(), 0, (0,)).find_outside_rows(
        "tabular", np.random.default_rng(0)
    )
    assert rows.tolist() == data.decoys.tolist()


def test_random_transforms_give_the_same_records_each_time(convert):
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return torch.randn(5), index % 3

    module = nn.Linear(5, 3)
    digests = {convert(module, Augmented(CLASSES))[0].digest for _ in range(2) if torch.rand(1)}
    assert len(digests) == 1
