"""LJSpeech: one reader, and so no clients of its own."""

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.archives import resolve_inside
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.tables import wrap_read_errors

DOWNLOAD = Download(
    title="LJSpeech",
    url="https://keithito.com/LJ-Speech-Dataset",
    layout="metadata.csv and wavs/ID.wav",
    archives=r"lj.?speech",
)
CREDIT = "The LJ Speech Dataset: Ito and Johnson, 2017. Public domain."
_TABLE = "metadata.csv"


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(_TABLE, "wavs")
    clips, transcripts = [], []
    with wrap_read_errors(directory / _TABLE):
        # Not CSV: its quotation marks need not pair up.
        lines = (directory / _TABLE).read_text(encoding="utf-8").splitlines()
        for number, fields in enumerate((line.split("|") for line in lines), 1):
            if len(fields) != 3:
                raise ValueError(f"row {number} is not ID|TRANSCRIPT|NORMALIZED TRANSCRIPT")
            clips.append(resolve_inside(directory / "wavs", f"{fields[0]}.wav"))
            transcripts.append(fields[2])
    return Corpus(
        sources={"audio": Source("audio", clips)},
        labels=[()] * len(clips),
        classes=(),
        transcripts=transcripts,
        locations=[clip.name for clip in clips],
        credit=CREDIT,
    )
