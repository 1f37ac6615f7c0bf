import numpy as np
import pytest
from PIL import Image

from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.manifest import load_corpus
from fedmm_audit.errors import InputError


@pytest.fixture
def load_tree(tmp_path, monkeypatch, messages):
    def write_and_load(*names):
        for name in names:
            (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.zeros((2, 2), np.uint8)).save(path, "PNG")
        monkeypatch.chdir(tmp_path)
        settings = load_scenario("smoke", {"data": "tree"}).variants[0].setup.data
        return load_corpus(settings, messages.append)

    return write_and_load


@pytest.mark.parametrize(
    ("names", "labels", "splits"),
    [
        (["bus/1.png", "train/1.JPG"], ["bus", "train"], None),
        (["cat/a/1.png", "dog/b/1.png"], ["cat", "dog"], None),
        (["pets/cat/1.png", "pets/dog/1.png"], ["cat", "dog"], None),
        (["Train/cat/1.png", "val/dog/1.png"], ["cat", "dog"], ["train", "dev"]),
        (["pets/test/1.png", "pets/training/dog/1.png"], ["", "dog"], ["test", "train"]),
    ],
)
def test_directories_name_the_class_and_the_split(load_tree, tmp_path, names, labels, splits):
    corpus = load_tree(*names)
    assert corpus.sources["image"].items == [tmp_path / "tree" / name for name in names]
    assert ["".join(label) for label in corpus.labels] == labels
    assert corpus.splits == splits


def test_other_files_are_left_out_and_counted(load_tree, messages):
    hidden = ("a/.DS_Store", "a/._1.wav", "__MACOSX/a/1.wav", "b/Thumbs.db")
    corpus = load_tree("a/1.wav", "b/1.wav", "b/notes.txt", "README", *hidden)
    assert (list(corpus.sources), corpus.classes, len(corpus.labels)) == (["audio"], ("a", "b"), 2)
    assert messages[0].endswith("no audio in a class's directory: 1 .txt, 1 no suffix.")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "manifest.csv"], "no subdirectory with image"),
        (["train/1.png", "test/1.png"], "no class directories"),
        (["train/cat/1.png", "extra/cat/1.png"], "beside 'extra'"),
        ([], "is no dataset, no directory"),
    ],
)
def test_errors_name_the_cause(load_tree, names, message):
    with pytest.raises(InputError, match=message):
        load_tree(*names)


def test_a_cycle_of_links_is_refused(load_tree, tmp_path):
    load_tree("a/1.png", "b/1.png")
    (tmp_path / "tree/a/parent").symlink_to(tmp_path / "tree")
    with pytest.raises(InputError, match="reached twice"):
        load_tree()
