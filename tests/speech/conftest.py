import json

import numpy as np
import pandas as pd
import pytest
import soundfile

from fedmm_audit.cache import Cache

VOCABULARY = ["<s>", "A", "<pad>", "|", "B", "C", "<unk>"]
WORDS = ("ab", "ba", "c", "cb a")
RATE = 8000


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A wav2vec2 with random weights and a frame every 20 ms, whose blank is not its first row."""
    import torch
    import transformers

    directory = tmp_path_factory.mktemp("wav2vec2")
    config = transformers.Wav2Vec2Config(
        vocab_size=len(VOCABULARY),
        pad_token_id=VOCABULARY.index("<pad>"),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        feat_extract_norm="layer",
        conv_dim=(32, 32),
        conv_kernel=(40, 10),
        conv_stride=(40, 8),
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=1,
    )
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    (directory / "vocab.json").write_text(json.dumps({t: row for row, t in enumerate(VOCABULARY)}))
    return str(directory)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A manifest of six speakers who hum each character at its own pitch."""
    directory, rng, rows = tmp_path_factory.mktemp("clips"), np.random.default_rng(0), []
    for number in range(168):
        text, speaker, take = WORDS[number % 4], number // 28, number % 28 // 4
        pitches = np.repeat([400 * (1 + "abc ".index(c)) for c in text], rng.integers(480, 800))
        sound = 0.3 * np.sin(2 * np.pi * pitches * np.arange(len(pitches)) / RATE)
        soundfile.write(directory / f"{number}.wav", sound + rng.normal(0, 0.1, len(sound)), RATE)
        split = "aux" if speaker == 5 else {0: "test", 1: "dev"}.get(take, "train")
        rows.append((f"{number}.wav", text.upper(), f"speaker {speaker}", split))
    table = pd.DataFrame(rows, columns=["audio", "transcript", "client", "split"])
    table.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture(scope="session")
def speech_cache(tmp_path_factory):
    return Cache.from_root(tmp_path_factory.mktemp("speech-cache"))
