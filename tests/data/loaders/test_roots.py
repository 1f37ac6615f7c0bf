"""Finding files below `data.root`, and unpacking them."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from fedmm_audit.data.loaders.archives import unpack_archive
from fedmm_audit.errors import InputError


def pack_directory(directory, stem, kind="zip"):
    """Replace `directory` with an archive of its contents."""
    archive = shutil.make_archive(str(stem), kind, directory)
    shutil.rmtree(directory)
    return Path(archive)


def write_archive(path, name, content=b"content"):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, content)
    else:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        with tarfile.open(path, "w") as archive:
            archive.addfile(member, io.BytesIO(content))
    return path


def test_root_may_be_at_any_sensible_depth(load_dataset, write_dataset):
    root = write_dataset("hapt")
    for start in (root / "RawData", root, root.parent, root.parent.parent):
        assert len(load_dataset("hapt", start).labels) == 9


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "bztar"])
def test_root_may_be_an_archive_or_the_directory_that_holds_it(
    load_dataset, write_dataset, tmp_path, kind
):
    archive = pack_directory(write_dataset("hapt"), tmp_path / "download" / "renamed", kind)
    assert (
        len(load_dataset("hapt", archive).labels)
        == len(load_dataset("hapt", archive.parent).labels)
        == 9
    )


def test_other_archives_beside_the_datasets_stay_closed(load_dataset, write_dataset, tmp_path):
    directory = pack_directory(
        write_dataset("hapt"), tmp_path / "downloads" / "HAPT Data Set"
    ).parent
    (directory / "A holiday.zip").write_text("Opening this would fail.")
    assert len(load_dataset("hapt", directory).labels) == 9


def test_ku_har_takes_the_trimmed_inner_archive_and_not_the_raw_one(
    load_dataset, write_dataset, tmp_path
):
    root, outer = write_dataset("ku_har"), tmp_path / "outer"
    raw = shutil.copytree(root, outer / "1.Raw_time_domian_data")
    (raw / "0.Stand" / "1001_A_1.csv").write_text("Reading this would fail.")
    shutil.make_archive(str(raw), "zip", raw)
    pack_directory(root, outer / "2.Trimmed_interpolated_data")
    assert len(load_dataset("ku_har", outer).labels) == 80
    assert (
        len(load_dataset("ku_har", pack_directory(outer, tmp_path / "45f952y38r-5")).labels) == 80
    )


def test_crisis_mmd_finds_lists_in_an_inner_zip_and_images_outside_it(
    load_dataset, write_dataset, tmp_path
):
    root = write_dataset("crisis_mmd")
    lists = root / "CrisisMMD_v2.0" / "crisismmd_datasplit_all"
    pack_directory(lists, lists)
    corpus = load_dataset("crisis_mmd", pack_directory(root, tmp_path / "CrisisMMD_v2.0", "gztar"))
    assert [path.is_file() for path in corpus.sources["image"].items] == [True] * 18


def test_meld_finds_clips_in_three_inner_archives(load_dataset, write_dataset, tmp_path):
    root = write_dataset("meld") / "MELD.Raw"
    for split, clips in [
        ("train", "train_splits"),
        ("dev", "dev_splits_complete"),
        ("test", "output_repeated_splits_test"),
    ]:
        shutil.make_archive(str(root / split), "gztar", root, clips)
        shutil.rmtree(root / clips)
    corpus = load_dataset("meld", pack_directory(root, tmp_path / "MELD.Raw", "gztar"))
    assert [path.is_file() for path in corpus.sources["audio"].items] == [True] * 28


def test_hidden_files_from_macos_are_ignored(load_dataset, write_dataset):
    root = write_dataset("ku_har")
    (root / "0.Stand" / "._1001_A_1.csv").write_bytes(b"\0\5\26\7")
    assert len(load_dataset("ku_har", root).labels) == 80


def test_archives_are_cached_by_content(cache, tmp_path):
    first = write_archive(tmp_path / "first.tar", "a/b.txt")
    directory = unpack_archive(first, cache)
    assert unpack_archive(shutil.copy(first, tmp_path / "second.tar"), cache) == directory
    assert (directory / "a" / "b.txt").stat().st_mode & 0o077 == 0
    write_archive(first, "a/b.txt", b"changed" * 2000)
    assert (unpack_archive(first, cache) / "a" / "b.txt").read_bytes() == b"changed" * 2000


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{}/escaped"])
def test_members_may_not_leave_their_directory(cache, tmp_path, suffix, name):
    archive = write_archive(tmp_path / f"bad{suffix}", name.format(tmp_path))
    with pytest.raises(InputError, match=rf"bad\{suffix}.*leads out"):
        unpack_archive(archive, cache)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_are_never_made(cache, tmp_path, kind):
    outside = tmp_path / "outside"
    outside.mkdir()
    link = tarfile.TarInfo("link")
    link.type, link.linkname = kind, str(outside)
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/file"), io.BytesIO())
    directory = unpack_archive(tmp_path / "links.tar", cache)
    assert not (directory / "link").is_symlink()
    assert not list(outside.iterdir())


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar"])
def test_a_truncated_download_is_named(load_dataset, write_dataset, tmp_path, kind):
    archive = pack_directory(write_dataset("hapt"), tmp_path / "hapt", kind)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(InputError, match=f"Cannot read .*{archive.name}"):
        load_dataset("hapt", archive)
