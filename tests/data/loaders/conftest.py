"""Small datasets of synthetic records, written in each publisher's layout."""

import gzip
import json
import struct

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data import loaders

RATE = 16_000
TONE = (0.3 * np.sin(np.arange(RATE // 4) / 5)).astype(np.float32)
SPLITS = ("train", "dev", "test")


def create_parents(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_audio(path):
    soundfile.write(create_parents(path), TONE, RATE)


def write_image(path, shade=0):
    Image.new("RGB", (16, 12), (shade, 90, 200)).save(create_parents(path))


def write_frames(directory, count):
    for frame in range(count):
        write_image(directory / f"img_{frame + 1:05}.jpg", shade=8 * frame)


def write_video(path, codec, with_audio):
    """Three seconds at four frames a second."""
    with av.open(str(create_parents(path)), "w") as container:
        video_stream = container.add_stream(codec, rate=4, width=32, height=32)
        if with_audio:
            audio_stream = container.add_stream("aac", rate=RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(TONE[None], format="fltp", layout="mono")
            frame.sample_rate = RATE
            container.mux(audio_stream.encode(frame) + audio_stream.encode())
        for shade in range(12):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 20 * shade, np.uint8))
            container.mux(video_stream.encode(frame))
        container.mux(video_stream.encode())


def make_index_grid(rows, columns):
    """Each cell equals its row index plus a tenth of its column index."""
    return np.arange(rows)[:, None] + np.arange(columns) / 10


def write_uci_har(root):
    for split, subjects in {"train": [1, 3, 5], "test": [2]}.items():
        directory = root / "UCI HAR Dataset" / split
        labels = np.tile([5, 5, 4, 4, 5, 1], len(subjects))
        np.savetxt(create_parents(directory / f"y_{split}.txt"), labels, "%d")
        np.savetxt(directory / f"subject_{split}.txt", np.repeat(subjects, 6), "%d")
        for channel, name in enumerate(f"{s}_{a}" for s in ("acc", "gyro") for a in "xyz"):
            path = create_parents(directory / "Inertial Signals" / f"body_{name}_{split}.txt")
            np.savetxt(path, np.tile(np.arange(128) + channel / 10, (len(labels), 1)), "%15.7e")


def write_hapt(root):
    directory = root / "RawData"
    labels = []
    for user in (1, 2, 3):
        for sensor in ("acc", "gyro"):
            np.savetxt(
                create_parents(directory / f"{sensor}_exp0{user}_user0{user}.txt"),
                make_index_grid(600, 3),
                "%g",
            )
        labels += [(user, user, 5, 11, 202), (user, user, 7, 203, 400), (user, user, 4, 401, 591)]
    np.savetxt(directory / "labels.txt", labels, "%d")


def write_ku_har(root):
    activities = "0.Stand 1.Sit 11.Walk 5.Lay 8.Jump 14.Run 15.Stair-up 16.Stair-down 7.Pick"
    rows = dict.fromkeys((1001, 1002, 1003, 1004, 1005, 1101), 520) | {1006: 300}
    for activity in activities.split():
        for subject, count in rows.items():
            path = create_parents(root / activity / f"{subject}_A_1.csv")
            np.savetxt(path, make_index_grid(count, 8), "%g", delimiter=",")


def write_mnist(root):
    for stem, count in {"train": 40, "t10k": 10}.items():
        digits = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, 1, 2] = digits + 100
        header = struct.pack(">4I", 2051, count, 28, 28)
        create_parents(root / f"{stem}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(header + images.data)
        )
        (root / f"{stem}-labels.idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, count) + digits.data
        )


def write_meld(root):
    directories = ("train_splits", "dev_splits_complete", "output_repeated_splits_test")
    speakers = {
        "train": ["Ada"] * 12 + ["Bo"] * 11 + ["Cy"] * 10 + ["All"] * 11,
        "dev": ["Ada", "Cy"],
        "test": ["Ada", "Di", "All"],
    }
    write_video(root / "clip.mp4", "mpeg4", with_audio=True)
    for split, directory in zip(SPLITS, directories, strict=True):
        rows = [
            (f"Line {line} of {split}, said aloud", name, ("joy", "anger")[line % 2], 0, line, 1)
            for line, name in enumerate(speakers[split])
        ]
        rows.append(("NA", "Ada", "surprise", 1, 0, 1))
        for _, _, _, dialogue, line, _ in rows:
            clip = create_parents(root / "MELD.Raw" / directory / f"dia{dialogue}_utt{line}.mp4")
            clip.write_bytes((root / "clip.mp4").read_bytes())
        if split == "dev":
            rows.append(("The publisher has no clip of this", "Ada", "joy", 110, 7, 1))
        columns = ["Utterance", "Speaker", "Emotion", "Dialogue_ID", "Utterance_ID", "Season"]
        table = pd.DataFrame(rows, columns=columns)
        table.to_csv(root / "MELD.Raw" / f"{split}_sent_emo.csv", index=False)


def write_crema_d(root):
    actors = [1001, 1002, 1003, 1004, 1076]
    votes = {"IEO_HAP_LO": "N", "IEO_ANG_HI": "A", "TIE_HAP_XX": "H:N", "MTI_SAD_XX": "S"}
    rows = [(f"{actor}_{clip}", vote) for actor in actors for clip, vote in votes.items()]
    for name, _ in rows:
        write_audio(root / "AudioWAV" / f"{name}.wav")
        write_video(root / "VideoFlash" / f"{name}.flv", "flv", with_audio=False)
    table = pd.DataFrame(rows, columns=["FileName", "MultiModalVote"])
    table.to_csv(create_parents(root / "processedResults" / "summaryTable.csv"))
    demographics = {"ActorID": actors, "Sex": "Female", "Race": "Asian", "Ethnicity": "Hispanic"}
    pd.DataFrame(demographics).to_csv(root / "VideoDemographics.csv", index=False)


def write_ucf101(root):
    clips = {
        f"{action}/v_{action}_g0{group}_c0{cut}": group
        for action in ("Archery", "Biking", "Typing")
        for group in (1, 2, 3)
        for cut in (1, 2)
    }
    for clip in clips:
        if not clip.startswith("Biking"):
            write_audio(root / "audios" / f"{clip}.wav")
            write_frames(root / "rawframes" / clip, 26)
    for fold in (1, 2, 3):
        for part in ("train", "val"):
            listed = [clip for clip, group in clips.items() if (group == fold) == (part == "val")]
            path = root / f"ucf101_{part}_split_{fold}_rawframes.txt"
            path.write_text("".join(f"{clip} 26 0\n" for clip in listed))


def write_moments(root, classes, frames):
    """`action00` is the rarest in training, and the most frequent in validation."""
    for action in range(classes + 1):
        for part, count in {"training": 1 + (action > 0), "validation": 1 + (action == 0)}.items():
            for video in range(count):
                clip = f"{part}/action{action:02}/video.{video}"
                write_audio(root / "audios" / f"{clip}.wav")
                write_frames(root / "rawframes" / clip, frames)
    write_audio(root / "audios" / "training" / "action01" / "undecodable.wav")


def write_hateful_memes(root):
    for name, count in {"train": 12, "dev_seen": 2, "test_seen": 4}.items():
        memes = [
            {"id": n, "img": f"img/{name}{n}.png", "label": n % 2, "text": f"{name}\u2028café {n}"}
            for n in range(count)
        ]
        for meme in memes:
            write_image(root / meme["img"])
        lines = "".join(json.dumps(meme, ensure_ascii=False) + "\n" for meme in memes)
        (root / f"{name}.jsonl").write_text(lines, "utf-8")


def write_crisis_mmd(root):
    directory = root / "CrisisMMD_v2.0"
    for split, count in zip(SPLITS, (12, 2, 4), strict=True):
        lines = ["event_name\ttweet_id\ttweet_text\timage\tlabel\tlabel_image"]
        for n in range(count):
            image = f"data_image/flood/{split}{n}.jpg"
            write_image(directory / image)
            label = ("vehicle_damage", "not_humanitarian")[n % 2]
            tweet = f'"{split} tweet {n // 2} https://example.org/a'
            lines.append(f"flood\t{n // 2}\t{tweet}\t{image}\taffected_individuals\t{label}")
        path = directory / "crisismmd_datasplit_all" / f"task_humanitarian_text_img_{split}.tsv"
        create_parents(path).write_text("\n".join(lines) + "\n")


WRITERS = {
    "uci_har": write_uci_har,
    "hapt": write_hapt,
    "ku_har": write_ku_har,
    "mnist": write_mnist,
    "meld": write_meld,
    "crema_d": write_crema_d,
    "ucf101": write_ucf101,
    "mit10": lambda root: write_moments(root, classes=10, frames=21),
    "mit51": lambda root: write_moments(root, classes=51, frames=1),
    "hateful_memes": write_hateful_memes,
    "crisis_mmd": write_crisis_mmd,
}


@pytest.fixture
def write_dataset(tmp_path):
    """Writes the named dataset and returns its root."""

    def write_named_dataset(name):
        root = tmp_path / "written" / name
        root.mkdir(parents=True)
        WRITERS[name](root)
        return root

    return write_named_dataset


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Lets each real archive be unpacked once."""
    return Cache.from_root(tmp_path_factory.mktemp("loader-cache"))


@pytest.fixture
def load_dataset(shared_cache):
    return lambda name, root=None, **options: loaders.load_corpus(
        DataSettings(name=name, root=root, **options), shared_cache
    )
