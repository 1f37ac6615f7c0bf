"""UCF101 and Moments in Time, in MMAction2's layout: audio tracks and frame directories."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.protocol import wrap_single_labels
from fedmm_audit.data.loaders.tables import wrap_read_errors

UCF101_DOWNLOAD = Download(
    title="UCF101",
    url="https://www.crcv.ucf.edu/data/UCF101.php",
    layout="what MMAction2's scripts extract: audios/CLASS/VIDEO.wav, "
    "rawframes/CLASS/VIDEO/img_NNNNN.jpg and ucf101_{train,val}_split_{1,2,3}_rawframes.txt",
    archives=r"ucf",
)
MOMENTS_DOWNLOAD = Download(
    title="Moments in Time",
    url="http://moments.csail.mit.edu/",
    layout="what MMAction2's scripts extract: audios/{training,validation}/CLASS/VIDEO.wav and "
    "rawframes/{training,validation}/CLASS/VIDEO/img_NNNNN.jpg",
    archives=r"^mit|moments",
)
UCF101_SPLITS = 3
_AUDIO_WINDOW_MS = (40, 20)


def read_ucf101(files: Files, fold: int) -> Corpus:
    lists = {
        "train": f"ucf101_train_split_{fold}_rawframes.txt",
        "test": f"ucf101_val_split_{fold}_rawframes.txt",
    }
    directory = files.find_directory("audios/*/*.wav", *lists.values())
    # Only 51 of the 101 classes have sound.
    clips_with_audio = set(_list_clips(directory, "*/*.wav"))
    splits = {
        clip: split
        for split, name in lists.items()
        for clip in _read_list(directory / name)
        if clip in clips_with_audio
    }
    corpus = _build_corpus(directory, splits, audio_frames=500, video_frames=10, frame_stride=25)
    # Clips such as v_Archery_g01_c01 and v_Archery_g01_c02 were cut from one video.
    groups = [re.sub(r"_c\d+$", "", clip) for clip in splits]
    return replace(corpus, blocks=groups, credit="UCF101: Soomro et al., 2012.")


def read_moments(files: Files, fold: int, class_count: int) -> Corpus:
    parts = {"train": "training", "test": "validation"}
    directory = files.find_directory(
        *(f"{kind}/{p}" for kind in ("audios", "rawframes") for p in parts.values())
    )
    clips = {split: _list_clips(directory, f"{part}/*/*.wav") for split, part in parts.items()}
    # The clips are sorted, so ties go to the class that is first in the alphabet.
    top_classes = dict(Counter(map(_get_clip_class, clips["train"])).most_common(class_count))
    if len(top_classes) < class_count:
        raise MOMENTS_DOWNLOAD.make_error(
            f"{directory / 'audios' / 'training'} holds {len(top_classes)} classes, "
            f"not {class_count}."
        )
    splits = {
        clip: split
        for split in parts
        for clip in clips[split]
        # MMAction2 leaves no frames for a video that it could not decode.
        if _get_clip_class(clip) in top_classes
        and any((directory / "rawframes" / clip).glob("img_*"))
    }
    corpus = _build_corpus(directory, splits, audio_frames=150, video_frames=8, frame_stride=10)
    return replace(
        corpus, credit="Moments in Time: Monfort et al., DOI 10.1109/TPAMI.2019.2901464."
    )


def _list_clips(directory: Path, pattern: str) -> list[str]:
    """The clips that have a sound track, each as a path that ends in `CLASS/VIDEO`."""
    audios = directory / "audios"
    return [
        path.relative_to(audios).with_suffix("").as_posix() for path in list_files(audios, pattern)
    ]


def _get_clip_class(clip: str) -> str:
    return clip.split("/")[-2]


def _read_list(path: Path) -> Sequence[str]:
    with wrap_read_errors(path):
        clips = [line.split()[0] for line in path.read_text("utf-8").splitlines() if line.strip()]
        if not clips or not all("/" in clip for clip in clips):
            raise ValueError("expected lines that start with CLASS/VIDEO")
    return clips


def _build_corpus(
    directory: Path, splits: dict[str, str], audio_frames: int, video_frames: int, frame_stride: int
) -> Corpus:
    audio_paths = [directory / "audios" / f"{clip}.wav" for clip in splits]
    frames = [directory / "rawframes" / clip for clip in splits]
    labels = [_get_clip_class(clip) for clip in splits]
    return Corpus(
        sources={
            "audio": Source(
                "audio", audio_paths, max_length=audio_frames, window_ms=_AUDIO_WINDOW_MS
            ),
            "video": Source("video", frames, max_length=video_frames, frame_stride=frame_stride),
        },
        labels=wrap_single_labels(labels),
        classes=tuple(sorted(set(labels))),
        splits=list(splits.values()),
        locations=list(splits),
    )
