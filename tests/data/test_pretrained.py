import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file

from fedmm_audit.data.pretrained import FrozenModel
from fedmm_audit.errors import InputError

MANIFEST = "label,image,text\na,0.png,a cat\nb,1.png,a dog and a cat\na,2.png,\nb,,dog\n"
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Directories of small untrained models, saved with their heads as published ones are."""
    torch.manual_seed(0)
    crop = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog"]
    mobilevit = tf.MobileViTConfig(
        hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8, 8, 8, 8, 8, 8, 24], initializer_range=0.5
    )
    mobilebert = tf.MobileBertConfig(
        vocab_size=8, hidden_size=16, embedding_size=8, intra_bottleneck_size=8, **TINY
    )
    parts = {
        "mobilenet": (
            tf.MobileNetV2ForImageClassification(tf.MobileNetV2Config(depth_multiplier=0.1)),
            tf.MobileNetV2ImageProcessorPil(**crop),
        ),
        "mobilevit": (
            tf.MobileViTForImageClassification(mobilevit),
            tf.MobileViTImageProcessorPil(**crop),
        ),
        "vit": (
            tf.ViTForImageClassification(tf.ViTConfig(hidden_size=8, image_size=32, **TINY)),
            tf.ViTImageProcessorPil(size=crop["crop_size"]),
        ),
        "mobilebert": (
            tf.MobileBertForPreTraining(mobilebert),
            tf.BertTokenizer(vocab={word: position for position, word in enumerate(words)}),
        ),
    }
    root = tmp_path_factory.mktemp("models")
    for name, (network, preprocessor) in parts.items():
        network.save_pretrained(root / name)
        preprocessor.save_pretrained(root / name)
    return {name: str(root / name) for name in parts}


def filter_feature_messages(messages):
    return [line for line in messages if line.startswith("Features")]


def test_real_encoders_run_once(prepare_manifest, tmp_path, cache):
    features = {"image": "facebook/dinov2-small", "text": "distilbert"}
    dataset = prepare_manifest(MANIFEST, features=features)
    image, text = dataset.schema.modalities
    assert (image.form, image.shape) == ("vector", (384,))
    assert (text.form, text.shape) == ("sequence", (32, 768))
    records = dataset.open()
    assert records.lengths["text"].tolist() == [4, 7, 0, 3]
    assert records.values["image"].any(axis=1).tolist() == [True, True, True, False]

    # With the arrays gone, the second run must assemble them from cached features.
    shutil.rmtree(dataset.directory)
    script = f"""
import sys
from pathlib import Path
from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.prepare import prepare
settings = DataSettings(name=sys.argv[1], features={features}, partition=dict(clients=1))
print(prepare(settings, Cache.from_root(Path(sys.argv[2]))).digest)
print(*{{"torch", "transformers"}} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, tmp_path / "manifest.csv", cache.root]
    assert subprocess.check_output(command, text=True).split() == [dataset.digest]


@pytest.mark.parametrize(("name", "width"), [("mobilenet", 1280), ("mobilevit", 24)])
def test_the_published_architectures(prepare_manifest, models, name, width):
    features = {"image": models[name], "text": models["mobilebert"]}
    dataset = prepare_manifest(MANIFEST, features=features, max_length={"text": 5})
    assert [modality.shape for modality in dataset.schema.modalities] == [(width,), (5, 16)]
    assert dataset.open().lengths["text"].tolist() == [4, 5, 0, 3]


def test_only_new_items_are_computed(prepare_manifest, models, messages, tmp_path):
    features = {"image": models["vit"]}
    first = prepare_manifest(MANIFEST, features=features)
    assert filter_feature_messages(messages) == ["Features of image: 3 to compute, 0 in the cache."]
    (tmp_path / "0.png").rename(tmp_path / "moved.png")
    second = prepare_manifest(
        MANIFEST.replace("0.png", "moved.png") + "a,3.png,\n", features=features
    )
    assert filter_feature_messages(messages) == ["Features of image: 1 to compute, 3 in the cache."]
    assert np.array_equal(second.open().values["image"][:4], first.open().values["image"])


def test_a_model_is_identified_by_its_content(models, tmp_path):
    copy = shutil.copytree(models["vit"], tmp_path / "copy")
    original = FrozenModel(models["vit"], "key").digest
    assert FrozenModel(str(copy), "key").digest == original
    (copy / "model.safetensors").write_bytes(b"other weights")
    assert FrozenModel(str(copy), "key").digest != original


def test_a_pooler_without_weights_is_not_used(models):
    image = Image.new("RGB", (8, 8), "red")
    first, second = (FrozenModel(models["vit"], "key").embed_images([image]) for _ in range(2))
    assert first.any()
    assert np.array_equal(first, second)


def test_video_gives_a_feature_per_frame_beside_its_sound(prepare_manifest, models, clip):
    manifest = "label,video,audio\na,clip.mkv,clip.mkv\nb,,clip.mkv\n"
    dataset = prepare_manifest(manifest, features={"video": models["vit"]})
    forms = [(modality.form, modality.shape) for modality in dataset.schema.modalities]
    assert forms == [("sequence", (10, 8)), ("signal", (298, 80))]
    assert dataset.open().lengths["video"].tolist() == [3, 0]


def test_invalid_files_stop_the_run_before_any_feature(prepare_manifest, models, cache):
    features = {"text": models["mobilebert"], "image": models["vit"]}
    with pytest.raises(InputError, match=r"row 3, image '.*gone\.png'"):
        prepare_manifest("label,text,image\na,cat,0.png\nb,dog,gone.png\n", features=features)
    assert not cache.get_path("features", "").exists()


@pytest.mark.parametrize(
    ("removed", "message"),
    [("model.safetensors", "has no model.safetensors"), ("tokenizer.json", "read text")],
)
def test_an_incomplete_model_is_rejected(prepare_manifest, models, tmp_path, removed, message):
    copy = shutil.copytree(models["mobilebert"], tmp_path / "copy")
    (copy / removed).unlink()
    with pytest.raises(InputError, match=message):
        prepare_manifest(MANIFEST, features={"text": str(copy)})


class PicklePayload:
    def __reduce__(self):
        return print, ("ran code",)


def test_a_state_dict_file_is_read_as_weights_only(prepare_manifest, models, tmp_path, capsys):
    copy = shutil.copytree(models["mobilebert"], tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    torch.save(weights, copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    original, converted = (
        FrozenModel(str(f), "key").embed_text("a cat", 8) for f in (models["mobilebert"], copy)
    )
    assert np.array_equal(original, converted)

    torch.save(weights | {"extra": PicklePayload()}, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="cannot be loaded"):
        prepare_manifest(MANIFEST, features={"text": str(copy)})
    assert "ran code" not in capsys.readouterr().out


def test_a_model_for_another_medium_is_rejected(prepare_manifest, models):
    with pytest.raises(InputError, match=r"data\.features\.image=.* cannot read images"):
        prepare_manifest(MANIFEST, features={"image": models["mobilebert"]})


def test_a_missing_directory_is_rejected():
    with pytest.raises(InputError, match=r"key=\./no/such/folder is no folder"):
        FrozenModel("./no/such/folder", "key")
