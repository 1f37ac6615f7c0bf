"""`model.pretrained`, `model.lora`, `model.frozen` and `data.tokenizer`, on tiny models."""

import json
import shutil

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file

from fedmm_audit import audit
from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import LABELS
from fedmm_audit.data.tokenizer import decode_tokens
from fedmm_audit.errors import InputError
from fedmm_audit.runner.plan import Planner
from fedmm_audit.scoring.scorer import Scorer
from fedmm_audit.target.factory import build_target
from fedmm_audit.tracing.module_state import ModuleState
from fedmm_audit.weight_files import read_weights

LETTERS = "abcdefghijklmnopqrstuvwxyz"
RECORD_COUNT = 60


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `bert`, `gpt2` and `vit`, and a manifest. For `gpt2`, id 0 is the token `!`."""
    root, rng = tmp_path_factory.mktemp("fine_tuning"), np.random.default_rng(0)
    torch.manual_seed(0)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "!", *LETTERS]
    pieces += [f"##{letter}" for letter in LETTERS]
    symbols = ["!", *LETTERS, "Ġ", "<|endoftext|>"]
    bert = tf.DistilBertConfig(
        vocab_size=len(pieces),
        dim=16,
        n_layers=1,
        n_heads=2,
        hidden_dim=16,
        max_position_embeddings=40,
    )
    gpt2 = tf.GPT2Config(
        vocab_size=len(symbols),
        bos_token_id=None,
        eos_token_id=None,
        n_embd=16,
        n_layer=1,
        n_head=2,
        n_positions=40,
    )
    vit = tf.ViTConfig(
        hidden_size=8,
        image_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    parts = {
        "bert": (
            tf.DistilBertForSequenceClassification(bert),
            tf.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}),
        ),
        "gpt2": (
            tf.GPT2LMHeadModel(gpt2),
            tf.GPT2Tokenizer(vocab={s: index for index, s in enumerate(symbols)}, merges=[]),
        ),
        "vit": (
            tf.ViTModel(vit),
            tf.ViTImageProcessorPil(
                size={"height": 32, "width": 32}, image_mean=[0.1, 0.5, 0.7], image_std=[0.2, 1, 3]
            ),
        ),
    }
    for name, (network, preprocessor) in parts.items():
        network.save_pretrained(root / name)
        preprocessor.save_pretrained(root / name)
    rows = []
    for index in range(RECORD_COUNT):
        Image.fromarray(rng.integers(256, size=(20, 50, 3), dtype=np.uint8)).save(
            root / f"{index}.png"
        )
        words = ("".join(rng.choice(list(LETTERS), 2)) for _ in range(1 + index % 4))
        rows.append(
            {"label": "ab"[index % 2], "text": " ".join(words) + "!", "image": f"{index}.png"}
        )
    pd.DataFrame(rows).to_csv(root / "manifest.csv", index=False)
    return root


def prepare_data(root, pretrained=None, modalities=("text",), **settings):
    settings = DataSettings(name=str(root / "manifest.csv"), modalities=modalities, **settings)
    cache = Cache.from_root(root / "cache")
    return prepare(settings, cache, pretrained=pretrained and str(root / pretrained))


def build(root, name, seed=0, **settings):
    data = prepare_data(root, name, ("image" if name == "vit" else "text",))
    model = ModelSettings(pretrained=str(root / name), **settings)
    return build_target(data.schema, model, seed), data


def list_pointers(module):
    return {
        name: p.const_data_ptr() for name, p in module.named_parameters() if not p.requires_grad
    }


def run_audit(root, directory, settings):
    common = {
        "data": {"name": str(root / "manifest.csv"), "modalities": ["text"]},
        "data.partition": {"name": "iid", "clients": 36},
        "train": {"rounds": 1, "evaluations": 1},
        "victims": {"rounds": [1], "bands": {"1": 3, "2-4": 0, "5-16": 0, "17+": 0}},
        "seeds": [0],
        "report.examples": True,
        "workers": 1,
        "cache": directory / "cache",
        "out": directory / "run",
    }
    return audit("ci_regression", common | {"attacks": ["adaptive"]} | settings)


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit"])
def test_predictions_equal_those_of_transformers_on_its_own_preprocessing(root, name):
    target, data = build(root, name)
    rows, table = np.arange(4), pd.read_csv(root / "manifest.csv")
    predictions = target.predict(target.initial_weights, data.open(), rows)
    if name == "vit":
        reference = tf.AutoModelForImageClassification.from_pretrained(root / name)
        processor = tf.AutoImageProcessor.from_pretrained(root / name)
        inputs = [
            processor(Image.open(root / x), return_tensors="pt") for x in table["image"][rows]
        ]
    else:
        reference = tf.AutoModelForSequenceClassification.from_pretrained(root / name)
        tokenizer = tf.AutoTokenizer.from_pretrained(root / name)
        inputs = [
            {"input_ids": tokenizer.encode(x, return_tensors="pt")} for x in table["text"][rows]
        ]
    head = {
        k: v for k, v in target.module.state_dict().items() if "classifier" in k or "score" in k
    }
    reference.load_state_dict(head, strict=False)
    expected = torch.cat([reference(**x).logits.softmax(1) for x in inputs]).detach()
    np.testing.assert_allclose(predictions, expected, atol=1e-6)


def test_the_head_is_new_and_depends_only_on_the_seed(root):
    heads = [build(root, "bert", seed)[0].module.classifier.weight for seed in (0, 1, 0)]
    saved = load_file(root / "bert" / "model.safetensors")["classifier.weight"]
    assert [heads[0].equal(other) for other in (*heads[1:], saved)] == [False, True, False]


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit"])
def test_targets_share_frozen_weights_after_training(root, name):
    targets = [build(root, name, seed, lora={"rank": 2}) for seed in (0, 1)]
    for target, data in targets:
        rngs, weights = [np.random.default_rng(0)], target.initial_weights[None]
        gradient = target.compute_mean_gradients(weights, data.open(), [np.arange(4)], rngs)
        assert all(x.any() for k, x in target.layout.split(gradient[0]).items() if "lora_B" in k)
    first, second = (list_pointers(target.module) for target, _ in targets)
    assert [x for x in first if first[x] != second[x] and "original_module" not in x] == []
    assert all("lora_" in x or "modules_to_save" in x for x in targets[0][0].layout.shapes)


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.add_(1)])
def test_a_write_to_a_shared_weight_is_detected_and_reaches_no_other_target(root, write):
    victim, attacker = (build(root, "bert", lora={})[0].module for _ in range(2))
    original = attacker.get_input_embeddings().weight.clone()

    def run_step():
        write(victim.get_input_embeddings().weight)
        assert attacker.get_input_embeddings().weight.equal(original)

    written = ModuleState(victim).find_writes(run_step)
    assert written == ["base_model.model.distilbert.embeddings.word_embeddings.weight"]
    assert victim.get_input_embeddings().weight.equal(original)


def test_adapters_that_peft_saved_match(root, tmp_path):
    target, _ = build(root, "bert", lora={"rank": 2})
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    network = tf.AutoModelForSequenceClassification.from_pretrained(root / "bert")
    client = peft.get_peft_model(network, config)
    client.save_pretrained(tmp_path)
    expected = target.module.state_dict(keep_vars=True)
    weights = read_weights(tmp_path / "adapter_model.safetensors", expected, target.layout.shapes)
    trained = {name: p for name, p in client.named_parameters() if p.requires_grad}
    assert list(trained) == list(target.layout.shapes)
    assert all(weights[name].equal(parameter) for name, parameter in trained.items())


def test_frozen_patterns_apply_to_any_architecture(root):
    schema = prepare_data(root).schema
    names = build_target(schema, ModelSettings()).layout.shapes
    remaining = build_target(schema, ModelSettings(frozen="*embedding*")).layout.shapes
    assert list(remaining) == [name for name in names if "embedding" not in name] != list(names)
    with pytest.raises(InputError, match="'embedding' matches no parameter"):
        build_target(schema, ModelSettings(frozen=["*embedding*", "embedding"]))


def test_the_cache_key_covers_the_weights(root, tmp_path, cache):
    directory = shutil.copytree(root / "bert", tmp_path / "bert")
    setup, data = resolve_setup({"model": {"pretrained": str(directory)}}), prepare_data(root)
    keys = []
    for _ in range(2):
        keys.append(Planner(cache, "cpu")._compute_training_key("train", setup, data))
        shutil.copy(root / "gpt2" / "model.safetensors", directory)
    assert keys[0] != keys[1]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"modalities": None}, r"one text modality.*Set data.modalities=\[text\]"),
        ("vit", {}, "one image modality, but the data have text"),
        ("bert", {"max_length": {"text": 41}}, "at most 40 tokens, not 41"),
        ("bert", {"max_length": {"text": 2}}, "must exceed the 2 special tokens"),
    ],
)
def test_data_that_do_not_fit_are_refused(root, name, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_data(root, name, **settings)


def test_bad_settings_and_pickled_weights_are_refused(root, tmp_path):
    with pytest.raises(InputError, match=r"no module 'query'.*q_lin"):
        build(root, "bert", lora={"target_modules": ["q_lin", "query"]})
    with pytest.raises(InputError, match=r"model.lora needs model.pretrained"):
        resolve_setup({"model": {"lora": {}}})
    with pytest.raises(InputError, match=r"excludes data.tokenizer"):
        resolve_setup({"model": {"pretrained": "a"}, "data": {"tokenizer": "b"}})
    directory = shutil.copytree(root / "bert", tmp_path / "bert")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model.safetensors\.$"):
        prepare_data(root, directory)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_stored_tokens_map_to_the_tokenizers_ids_and_decode(root, name):
    data, text = (
        prepare_data(root, tokenizer=str(root / name)),
        pd.read_csv(root / "manifest.csv")["text"][3],
    )
    (modality,), records = data.schema.modalities, data.open()
    tokens = records.values["text"][3, : records.lengths["text"][3]]
    assert modality.swap_padding(tokens).tolist() == tf.AutoTokenizer.from_pretrained(
        root / name
    ).encode(text)
    assert tokens.all()
    assert decode_tokens(modality, modality.drop_special_tokens(tokens)) == text


def test_special_tokens_earn_no_score(root):
    data = prepare_data(root, tokenizer=str(root / "bert"))
    records = data.open()
    scorer, tokens = Scorer(data, records.take(data.aux)), records.values["text"][data.clients[0]]
    special = np.array([2, 3])

    def score(guess):
        rows, _ = scorer.score(0, (0,), {"text": guess, LABELS: np.ones(2)}, {"text": [special]})
        return {row["metric"]: row["value"] for row in rows}

    assert score(special)["token_f1"] == score(special)["rouge_l"] == 0
    assert score(np.setdiff1d(tokens, [0]))["token_f1"] == 1
    assert score(np.setdiff1d(tokens, [0, *special]))["token_f1"] == 1
    assert not np.isin(special, scorer.baselines["text"].best("token_f1", 1, 1)).any()


def test_trainable_embeddings_leak_every_token_including_id_zero(root, tmp_path):
    result = run_audit(
        root, tmp_path, {"model.pretrained": str(root / "gpt2"), "variants": {"none": {}}}
    )
    rows = result.table.query("metric == 'token_f1' and variant == 'none'")
    assert rows["value"].tolist() == [1]


def test_lora_caches_only_trained_tensors_and_frozen_embeddings_never_pass(root, tmp_path):
    model = {"pretrained": str(root / "bert"), "lora": {"rank": 2}}
    variants = {"noised": {"defense": {"name": "gaussian", "deviation": 10}}}
    result = run_audit(
        root, tmp_path, {"model": model, "variants": variants, "attacks": ["adaptive", "dlg"]}
    )
    rows = result.table.query("modality == 'text'")
    assert set(rows["attack"]) == {"adaptive", "dlg"}
    assert set(rows["status"]) == {"inconclusive"}
    assert rows["limitation_details"].str.contains("frozen Embedding at .*word_embeddings").all()
    size = build(root, "bert", lora={"rank": 2})[0].layout.size
    files = list((tmp_path / "cache").rglob("*.safetensors"))
    assert max(tensor.numel() for file in files for tensor in load_file(file).values()) == size


def test_the_report_gives_the_share_of_hash_buckets(root, tmp_path):
    settings = {"variants": {"none": {}}, "attacks": [{"name": "dlg", "steps": 1}]}
    result = run_audit(root, tmp_path, settings)
    (described,) = json.loads((result.folder / "run.json").read_text())["data"].values()
    data = prepare_data(root, partition={"name": "iid", "clients": 36})
    texts = pd.read_csv(root / "manifest.csv")["text"].str.rstrip("!").str.split()
    listed = set(texts[data.aux].sum())
    expected = np.mean([word not in listed for word in texts[np.concatenate(data.clients)].sum()])
    assert described["bucket_shares"] == {"text": pytest.approx(expected)}
    assert f"{expected:.1%} of the clients" in (result.folder / "report.html").read_text()
