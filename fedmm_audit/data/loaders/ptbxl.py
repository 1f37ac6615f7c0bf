"""PTB-XL: twelve-lead ECGs, as limb leads and chest leads, with five diagnostic superclasses."""

import ast
from pathlib import Path

import numpy as np

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.archives import resolve_inside
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.protocol import mask_by_client_size
from fedmm_audit.data.loaders.tables import (
    format_row_locations,
    map_keys,
    read_table,
    wrap_read_errors,
)

DOWNLOAD = Download(
    title="PTB-XL 1.0.3",
    url="https://physionet.org/content/ptb-xl/1.0.3/",
    layout="ptbxl_database.csv, scp_statements.csv and records100/*/*_lr.{hea,dat}",
    archives=r"ptb.?xl",
)
CREDIT = "PTB-XL: Wagner et al., DOI 10.1038/s41597-020-0495-6. CC BY 4.0."
_CLASSES = ("NORM", "MI", "STTC", "CD", "HYP")
_SPLITS = {str(fold): "train" for fold in range(1, 9)} | {"9": "dev", "10": "test"}
_MIN_SITE_RECORDS = 10
_LEADS = ["I", "II", "III", "AVR", "AVL", "AVF", "V1", "V2", "V3", "V4", "V5", "V6"]
_STEPS = 1000
_UNITS_PER_MILLIVOLT = 1000


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory("ptbxl_database.csv", "scp_statements.csv", "records100")
    superclasses = _read_superclasses(directory / "scp_statements.csv")
    path = directory / "ptbxl_database.csv"
    with wrap_read_errors(path):
        columns = ["patient_id", "sex", "site", "scp_codes", "strat_fold", "filename_lr"]
        table = read_table(path, columns)
        table = table.assign(split=map_keys(table["strat_fold"], _SPLITS, "strat_fold"))
        table = table[table["site"] != ""]
        table = table[mask_by_client_size(table["site"], table["split"], _MIN_SITE_RECORDS)]
        labels = [_parse_diagnoses(codes, superclasses) for codes in table["scp_codes"]]
        sexes = map_keys(table["sex"], {"0": "male", "1": "female"}, "sex")
        records = [resolve_inside(directory, name) for name in table["filename_lr"]]
    DOWNLOAD.require_paths(
        Path(f"{record}.{suffix}") for record in records for suffix in ("hea", "dat")
    )
    leads = np.empty((len(records), _STEPS, len(_LEADS)), np.float32)
    for row, record in enumerate(records):
        leads[row] = _read_record(record) / _UNITS_PER_MILLIVOLT
    return Corpus(
        sources={
            "limb": Source("signal", leads[:, :, :6], max_length=_STEPS),
            "chest": Source("signal", leads[:, :, 6:], max_length=_STEPS),
        },
        labels=labels,
        classes=_CLASSES,
        multi_label=True,
        metric="macro_f1",
        clients=table["site"].str.removesuffix(".0").tolist(),
        subjects=table["patient_id"].str.removesuffix(".0").tolist(),
        splits=table["split"].tolist(),
        attributes={"sex": sexes},
        locations=format_row_locations(path, table),
        credit=CREDIT,
    )


def _read_superclasses(path: Path) -> dict[str, str]:
    code = "Unnamed: 0"  # What pandas calls the first column, whose header is empty.
    table = read_table(path, [code, "diagnostic_class"])
    return dict(zip(table[code], table["diagnostic_class"], strict=True))


def _parse_diagnoses(codes: str, superclasses: dict[str, str]) -> tuple[str, ...]:
    """The superclasses of the statements that were made with certainty."""
    try:
        likelihoods = dict(ast.literal_eval(codes))
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"scp_codes {codes!r} is not a mapping") from error
    diagnoses = {superclasses.get(code) for code, percent in likelihoods.items() if percent == 100}
    return tuple(name for name in _CLASSES if name in diagnoses)


def _read_record(record: Path) -> np.ndarray:
    """A WFDB record's samples. All have one format, so the header serves only to check them."""
    header, samples = Path(f"{record}.hea"), Path(f"{record}.dat")
    with wrap_read_errors(header):
        lines = [line.split() for line in header.read_text("utf-8").splitlines()]
        leads = [fields for fields in lines[1:] if len(fields) == 9 and fields[1] == "16"]
        if [fields[8].upper() for fields in leads] != _LEADS:
            raise ValueError(f"expected the leads {', '.join(_LEADS)} in WFDB format 16")
        checksums = [int(fields[6]) % 2**16 for fields in leads]
    with wrap_read_errors(samples):
        values: np.ndarray = np.fromfile(samples, "<i2")
        if values.size != _STEPS * len(_LEADS):
            raise ValueError(f"expected {_STEPS} samples of {len(_LEADS)} leads")
        values = values.reshape(_STEPS, len(_LEADS))
        if (values.sum(axis=0, dtype=np.int64) % 2**16).tolist() != checksums:
            raise ValueError("its samples do not match the header's checksums")
    return values
