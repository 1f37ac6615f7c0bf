"""Huge files are truncated or rejected, embedded code never runs, and no error prints a record."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile

from fedmm_audit import size_limits
from fedmm_audit.config.presets import parse_yaml
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.loaders import archives
from fedmm_audit.data.text_files import MAX_TEXT_CHARACTERS, read_text
from fedmm_audit.errors import InputError


def make_yaml_bomb(template):
    steps = (f"a{n}: &a{n} " + template.replace("X", f"*a{n - 1}") for n in range(1, 15))
    return "\n".join(["a0: &a0 {x: 1}", *steps])


YAML_BOMBS = {
    "aliases": make_yaml_bomb("[X, X, X, X, X]"),
    "merge keys": make_yaml_bomb("{<<: [X, X, X, X, X]}"),
    "aliases as keys": make_yaml_bomb("{? [X, X, X, X, X] : 1}"),
    "nesting": "[" * 17 + "1" + "]" * 17,
    "a cycle": "&a [*a]",
}


@pytest.mark.parametrize("text", YAML_BOMBS.values(), ids=YAML_BOMBS)
def test_yaml_that_would_grow_without_bound_is_rejected(text):
    with pytest.raises(InputError, match="20,000 values or 16 levels"):
        parse_yaml(text, "it")


def test_small_aliases_and_merge_keys_work():
    assert parse_yaml("a: &a {1: 2}\nb: {<<: *a, c: 3}", "it")["b"] == {"1": 2, "c": 3}


def test_a_dotted_key_has_the_same_limit():
    with pytest.raises(InputError, match="at most 16 levels"):
        load_scenario("smoke", {"a." * 5000 + "a": 1})


def test_a_huge_scenario_is_rejected(tmp_path):
    (tmp_path / "huge.yaml").write_text("title: " + "x" * 300_000)
    with pytest.raises(InputError, match="over 256,000 bytes"):
        load_scenario(tmp_path / "huge.yaml")


@pytest.mark.parametrize("changes", [{"data.image_size": 1025}, {"data.max_length.text": 10**9}])
def test_records_cannot_be_padded_to_any_size(changes):
    with pytest.raises(InputError, match="must be at most"):
        load_scenario("smoke", changes)


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_a_image_is_rejected_by_the_size_that_it_declares(prepare_manifest, tmp_path, side):
    png = bytearray((tmp_path / "0.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "bomb.png").write_bytes(png)
    with pytest.raises(InputError, match=r"row 3, image .* more than 80,000,000 pixels"):
        prepare_manifest("label,image\na,0.png\nb,bomb.png\n")


def test_an_archive_may_not_grow_without_bound(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(size_limits, "_ALWAYS_ALLOWED_BYTES", 10**5)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("zeros", bytes(10**6))
    with pytest.raises(InputError, match="over 100 times"):
        archives.unpack_archive(tmp_path / "bomb.zip", cache)


def test_only_the_start_of_a_long_record_is_read(prepare_manifest, tmp_path):
    """Each file ends in something that would be rejected."""
    wave = np.append(np.sin(np.arange(8000.0)), np.nan)
    soundfile.write(tmp_path / "a.wav", wave, 8000, subtype="FLOAT")
    np.save(tmp_path / "a.npy", wave)
    (tmp_path / "a.csv").write_bytes(b"1,2\n3,-5\n" * 10_000 + b"\xff")
    (tmp_path / "a.txt").write_bytes(b"word " * 300_000 + b"\xff")
    text = "label,audio,signal_a,signal_b,text_file\n" + "a,a.wav,a.npy,a.csv,a.txt\n" * 2
    limits = dict.fromkeys(("audio", "signal_a", "signal_b"), 20)
    lengths = prepare_manifest(text, max_length=limits).open().lengths
    assert [modality_lengths[0] for modality_lengths in lengths.values()] == [20, 20, 20, 32]
    assert len(read_text(tmp_path / "a.txt")) == MAX_TEXT_CHARACTERS


class Payload:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


@pytest.mark.parametrize("column", ["signal", "image", "audio"])
def test_a_pickle_in_any_column_is_not_run(prepare_manifest, tmp_path, column):
    np.save(tmp_path / "a.npy", np.array([Payload(tmp_path / "ran")]))
    with pytest.raises(InputError):
        prepare_manifest(f"label,{column}\na,a.npy\nb,a.npy\n")
    assert not (tmp_path / "ran").exists()


def test_remote_model_code_is_not_run(prepare_manifest, tmp_path):
    (directory := tmp_path / "model").mkdir()
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (directory / "model.safetensors").touch()
    (directory / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}'
    )
    with pytest.raises(InputError, match=r"cannot be loaded.*custom code"):
        prepare_manifest("label,text\na,one\nb,two\n", features={"text": str(directory)})
    assert not (tmp_path / "ran").exists()


INVALID_MANIFESTS = {
    "no header": "a,Text me the SECRET\nb,another SECRET\n",
    "text in place of labels": "label,text\n" + "".join(f"SECRET {n},a\n" for n in range(40)),
    "text in place of a split": "label,text,split\na,train,SECRET\n",
    "text in place of a path": "label,image\na,She has a SECRET. It hurts.\nb,0.png\n",
    "a ragged row": "label,text\na,SECRET,SECRET\n",
    "a stray quotation mark": 'label,text\na,"SECRET" SECRET\n',
    "text in a signal's file": "label,signal\na,note.csv\nb,note.csv\n",
}


@pytest.mark.parametrize("text", INVALID_MANIFESTS.values(), ids=INVALID_MANIFESTS)
def test_no_message_repeats_a_record(prepare_manifest, messages, tmp_path, text):
    (tmp_path / "note.csv").write_text("1,SECRET\n")
    with pytest.raises(InputError) as error_info:
        prepare_manifest(text)
    assert "SECRET" not in " ".join([str(error_info.value), *messages])
