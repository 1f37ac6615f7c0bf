"""Named datasets. Each loader describes a publisher's files as a `Corpus`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders import (
    actions,
    adult,
    crema_d,
    crisis_mmd,
    fsdd,
    hapt,
    hateful_memes,
    ku_har,
    librispeech,
    ljspeech,
    meld,
    mnist,
    motionsense,
    ptbxl,
    smartwatch,
    uci_har,
)
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.protocol import SUBJECT_FOLDS
from fedmm_audit.errors import InputError, suggest


@dataclass(frozen=True)
class _Loader:
    download: Download
    read: Callable[[Files, int], Corpus]
    folds: int = 1


_LOADERS = {
    "adult": _Loader(adult.DOWNLOAD, adult.read_corpus),
    "crema_d": _Loader(crema_d.DOWNLOAD, crema_d.read_corpus, SUBJECT_FOLDS),
    "crisis_mmd": _Loader(crisis_mmd.DOWNLOAD, crisis_mmd.read_corpus),
    "fsdd": _Loader(fsdd.DOWNLOAD, fsdd.read_corpus),
    "hapt": _Loader(hapt.DOWNLOAD, hapt.read_corpus),
    "hateful_memes": _Loader(hateful_memes.DOWNLOAD, hateful_memes.read_corpus),
    "ku_har": _Loader(ku_har.DOWNLOAD, ku_har.read_corpus, SUBJECT_FOLDS),
    "librispeech": _Loader(librispeech.DOWNLOAD, librispeech.read_corpus),
    "ljspeech": _Loader(ljspeech.DOWNLOAD, ljspeech.read_corpus),
    "meld": _Loader(meld.DOWNLOAD, meld.read_corpus),
    "mit10": _Loader(actions.MOMENTS_DOWNLOAD, partial(actions.read_moments, class_count=10)),
    "mit51": _Loader(actions.MOMENTS_DOWNLOAD, partial(actions.read_moments, class_count=51)),
    "mnist": _Loader(mnist.DOWNLOAD, mnist.read_corpus),
    "mnist5k": _Loader(mnist.SUBSET_DOWNLOAD, mnist.read_subset),
    "motionsense": _Loader(motionsense.DOWNLOAD, motionsense.read_corpus),
    "ptbxl": _Loader(ptbxl.DOWNLOAD, ptbxl.read_corpus),
    "ucf101": _Loader(actions.UCF101_DOWNLOAD, actions.read_ucf101, actions.UCF101_SPLITS),
    "uci_har": _Loader(uci_har.DOWNLOAD, uci_har.read_corpus),
}
NAMES = (*_LOADERS, "smartwatch")


def load_corpus(settings: DataSettings, cache: Cache) -> Corpus:
    """The dataset that `settings` names, from the files below `settings.root`."""
    if settings.name == "smartwatch":
        _check_fold(settings, 1)
        return smartwatch.read_corpus()
    if settings.name not in _LOADERS:
        choices = suggest(settings.name, [*NAMES, "clipart"])
        raise InputError(f"There is no dataset {settings.name!r}. {choices}")
    loader = _LOADERS[settings.name]
    _check_fold(settings, loader.folds)
    corpus = loader.read(Files(loader.download, settings.root, cache), settings.fold)
    _check_media(corpus, settings, loader.download)
    _check_splits(corpus, settings, loader.download)
    return corpus


def _check_fold(settings: DataSettings, folds: int) -> None:
    if settings.fold > folds:
        available = f"folds 1 to {folds}" if folds > 1 else "only one split"
        raise InputError(f"data.fold is {settings.fold}, but {settings.name} has {available}.")


def _check_media(corpus: Corpus, settings: DataSettings, download: Download) -> None:
    """Only the modalities in use need their files."""
    chosen = {str(modality) for modality in settings.modalities or corpus.sources}
    download.require_paths(
        item
        for position, (name, source) in enumerate(corpus.sources.items())
        if name in chosen or str(position) in chosen
        for item in source.items
        if isinstance(item, Path)
    )


def _check_splits(corpus: Corpus, settings: DataSettings, download: Download) -> None:
    # Without this, a partial copy would be tested on a drawn split under the published name.
    for split in ("train", "test"):
        if corpus.splits is not None and split not in corpus.splits:
            raise download.make_error(
                f"{settings.root} holds no usable record of the {split} split."
            )
