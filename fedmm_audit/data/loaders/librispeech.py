"""LibriSpeech: read English, with each reader as a client."""

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.tables import wrap_read_errors

DOWNLOAD = Download(
    title="LibriSpeech",
    url="https://www.openslr.org/12",
    layout="LibriSpeech/SUBSET/READER/CHAPTER/ with READER-CHAPTER.trans.txt and its .flac files",
    archives=r"librispeech|(train|dev|test)-(clean|other)",
)
CREDIT = "LibriSpeech: Panayotov et al., ICASSP 2015. CC BY 4.0."
_IN_SUBSET = "*/*/*.trans.txt"
_IN_CORPUS = f"*/{_IN_SUBSET}"


def read_corpus(files: Files, fold: int) -> Corpus:
    corpus_root = files.search_directory(_IN_CORPUS)
    chapters = (
        list_files(corpus_root, _IN_CORPUS)
        if corpus_root
        else list_files(files.find_directory(_IN_SUBSET), _IN_SUBSET)
    )
    clips, transcripts = [], []
    for chapter in chapters:
        with wrap_read_errors(chapter):
            for line in filter(str.strip, chapter.read_text(encoding="utf-8").splitlines()):
                name, _, text = line.partition(" ")
                clips.append(chapter.with_name(f"{name}.flac"))
                transcripts.append(text)
    readers = [clip.parents[1].name for clip in clips]
    splits = [clip.parents[2].name.partition("-")[0] for clip in clips]
    # Subsets of one kind, such as dev-clean alone, are split by reader instead.
    has_published_splits = {"train", "test"} <= set(splits) <= {"train", "dev", "test"}
    return Corpus(
        sources={"audio": Source("audio", clips)},
        labels=[()] * len(clips),
        classes=(),
        transcripts=transcripts,
        clients=readers,
        subjects=readers,
        splits=splits if has_published_splits else None,
        locations=[clip.name for clip in clips],
        credit=CREDIT,
    )
