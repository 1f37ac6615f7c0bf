import sys

import numpy as np
import pytest

from fedmm_audit.data.fingerprints import UNREADABLE, compute_fingerprint
from fedmm_audit.data.signals import read_signal, standardize_channels
from fedmm_audit.errors import InputError

pytest.importorskip("wfdb")
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")

FIRST = np.array([[1.5, 7], [2.5, 3], [6.5, 1]])
SECOND = np.array([[4, 2], [0, 5], [1, 9]])
MANIFEST = "label,signal\na,fixed\nb,variable\n"


def format_signal_lines(file_name, storage_format):
    return "".join(f"{file_name} {storage_format} 1000/mV 16 0 0 0 0 {n}\n" for n in ("I", "II"))


def write_segment(directory, name, values):
    header = f"{name} 2 100 {len(values)}\n" + format_signal_lines(f"{name}.dat", 16)
    (directory / f"{name}.hea").write_text(header)
    (values * 1000).astype("<i2").tofile(directory / f"{name}.dat")


@pytest.fixture(autouse=True)
def write_records(tmp_path):
    write_segment(tmp_path, "first", FIRST)
    write_segment(tmp_path, "second", SECOND)
    headers = {
        "layout": "layout 2 100 0\n" + format_signal_lines("~", 0),
        "fixed": "fixed/2 2 100 6\nfirst 3\nsecond 3\n",
        "variable": "variable/3 2 100 6\nlayout 0\nfirst 3\nsecond 3\n",
        "gap": "gap/4 2 100 8\nlayout 0\nfirst 3\n~ 2\nsecond 3\n",
    }
    for name, header in headers.items():
        (tmp_path / f"{name}.hea").write_text(header)


@pytest.mark.parametrize("suffix", ["", ".hea", ".dat"])
def test_a_record_is_named_by_any_of_its_files(tmp_path, suffix):
    assert read_signal(tmp_path / f"first{suffix}", 10) == pytest.approx(
        standardize_channels(FIRST)
    )


def test_a_header_may_omit_the_length(tmp_path):
    (tmp_path / "first.hea").write_text("first 2 100\n" + format_signal_lines("first.dat", 16))
    assert read_signal(tmp_path / "first", 2) == pytest.approx(standardize_channels(FIRST[:2]))


@pytest.mark.parametrize("name", ["fixed", "variable"])
def test_segments_are_joined(tmp_path, name):
    expected = standardize_channels(np.vstack([FIRST, SECOND])[:5])
    assert read_signal(tmp_path / name, 5) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["second", "fixed", "variable", "gap"])
def test_a_fingerprint_covers_every_data_file_and_header(tmp_path, name):
    fingerprints = {UNREADABLE, compute_fingerprint(tmp_path / name, "signal")}
    write_segment(tmp_path, "second", SECOND[::-1])
    fingerprints.add(compute_fingerprint(tmp_path / name, "signal"))
    header = tmp_path / "second.hea"
    header.write_text(header.read_text().replace("1000/mV", "200/mV"))
    fingerprints.add(compute_fingerprint(tmp_path / name, "signal"))
    assert len(fingerprints) == 4


def test_a_changed_segment_is_read_again(prepare_manifest, tmp_path):
    prepare_manifest(MANIFEST)
    write_segment(tmp_path, "second", SECOND[::-1])
    expected = standardize_channels(np.vstack([FIRST, SECOND[::-1]]))
    assert prepare_manifest(MANIFEST).open().values["signal"][0] == pytest.approx(expected)


def test_a_record_without_a_fingerprint_is_never_cached(prepare_manifest, tmp_path):
    (tmp_path / "second.dat").unlink()
    with pytest.raises(InputError, match="row 2, signal: has a file that is missing"):
        prepare_manifest(MANIFEST, max_length={"signal": 3})


@pytest.mark.parametrize("header", ["", "junk !", "fixed/1 2 100 3\nfixed 3\n"])
def test_a_corrupt_header_is_rejected_by_row(prepare_manifest, tmp_path, header):
    (tmp_path / "fixed.hea").write_text(header)
    with pytest.raises(InputError, match="row 2, signal: "):
        prepare_manifest(MANIFEST)


def test_a_missing_extra_gives_the_command(prepare_manifest, monkeypatch):
    monkeypatch.setitem(sys.modules, "wfdb", None)
    with pytest.raises(InputError, match=r'pip install "\.\[ecg\]"'):
        prepare_manifest(MANIFEST)
