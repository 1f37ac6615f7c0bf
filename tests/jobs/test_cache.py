import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedmm_audit import InputError, RunError
from fedmm_audit import cache as cache_module
from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.prepare import prepare


def write_entry(directory):
    (directory / "clients").mkdir()
    (directory / "clients" / "state").write_text("weights")
    (directory / "result").write_text("0.25")


def read_files(directory):
    return {
        str(f.relative_to(directory)): f.read_bytes() for f in directory.rglob("*") if f.is_file()
    }


def list_staging_directories(cache):
    return list(cache.root.glob("*/.*"))


def modify_file(file):
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"7")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "truncated": lambda entry: os.truncate(entry / "clients" / "state", 3),
    "altered": lambda entry: modify_file(entry / "result"),
    "missing file": lambda entry: (entry / "result").unlink(),
    "extra file": lambda entry: (entry / "clients" / "other").touch(),
    "empty seal": lambda entry: os.truncate(entry / ".seal", 0),
    "no seal": lambda entry: (entry / ".seal").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_by_the_next_run(cache, damage):
    entry = cache.get_or_build("kind", "key", write_entry)
    whole = read_files(entry)
    assert Cache(cache.root).has_entry("kind", "key")
    DAMAGE[damage](entry)
    assert not Cache(cache.root).has_entry("kind", "key")
    assert read_files(Cache(cache.root).get_or_build("kind", "key", write_entry)) == whole
    assert not list_staging_directories(cache)


def test_an_entry_does_not_pass_for_another(cache):
    cache.get_or_build("kind", "key", write_entry).rename(cache.get_path("kind", "other"))
    assert not cache.has_entry("kind", "other")
    assert not cache.has_entry("kind", "key")


def test_altered_records_are_rebuilt(cache):
    first = prepare(DataSettings(), cache)
    pixels = np.array(first.open().values["image"])
    modify_file(first.directory / "values-0.npy")
    assert not np.array_equal(first.open().values["image"], pixels)
    assert np.array_equal(prepare(DataSettings(), Cache(cache.root)).open().values["image"], pixels)


def test_a_run_hashes_an_entry_once(cache, monkeypatch):
    cache.get_or_build("kind", "key", write_entry)
    hashed, later, file_digest = [], Cache(cache.root), cache_module.file_digest
    monkeypatch.setattr(cache_module, "file_digest", lambda f: hashed.append(f) or file_digest(f))
    for _ in range(3):
        later.get_or_build("kind", "key", pytest.fail)
    assert sorted(file.name for file in hashed) == ["result", "state"]


def test_of_two_runs_that_build_one_entry_the_first_to_finish_wins(cache):
    def build_concurrently(directory):
        (directory / "result").write_text("second")
        other = Cache(cache.root)
        other.remove_stale_files()
        other.get_or_build("kind", "key", write_entry)
        assert (directory / "result").exists()

    assert (cache.get_or_build("kind", "key", build_concurrently) / "result").read_text() == "0.25"
    assert not list_staging_directories(cache)


def test_the_staging_directory_of_a_dead_process_is_removed(cache):
    script = """
import os, pathlib, sys
from fedmm_audit.cache import Cache
Cache(pathlib.Path(sys.argv[1])).get_or_build("kind", "key", lambda directory: os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script, cache.root]).returncode == 9
    assert list_staging_directories(cache)
    assert not cache.get_path("kind", "key").exists()
    cache.remove_stale_files()
    assert not list_staging_directories(cache)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_and_costs_only_the_entry_being_written(cache):
    def raise_disk_full(directory):
        write_entry(directory)
        Path("/dev/full").write_text("more")

    cache.get_or_build("kind", "early", write_entry)
    with pytest.raises(RunError, match="is full"):
        cache.get_or_build("kind", "late", raise_disk_full)
    assert [entry.name for entry in cache.get_path("kind", "").iterdir()] == ["early"]
    assert Cache(cache.root).has_entry("kind", "early")
    assert not list_staging_directories(cache)


def test_a_file_is_refused_as_the_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="not a folder"):
        Cache.from_root(tmp_path / "file").get_or_build("kind", "key", write_entry)
