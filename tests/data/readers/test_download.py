from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hrn.data.readers.download import fetch, fetch_folder
from hrn.errors import HrnError

CONTENT = bytes(range(256)) * 10
FOLDER = Path("sets")


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_download_goes_on(honours_ranges, server):
    remote = server.offer("a.bin", CONTENT)
    server.breaks_after = 1000
    with pytest.raises(HrnError, match=r"broke off.*again.*put a copy at sets/a\.bin"):
        fetch(remote, FOLDER)
    assert not (FOLDER / "a.bin").exists()
    server.breaks_after, server.honours_ranges = None, honours_ranges
    assert fetch(remote, FOLDER).read_bytes() == CONTENT
    assert server.starts == [0, 1000]


def test_a_download_that_lacks_only_its_name(server):
    FOLDER.mkdir()
    (FOLDER / "a.bin.part").write_bytes(CONTENT)
    assert fetch(server.offer("a.bin", CONTENT), FOLDER).read_bytes() == CONTENT


def test_a_wrong_checksum_starts_afresh(server):
    remote = server.offer("a.bin", CONTENT)
    server.offer("a.bin", CONTENT[::-1])
    with pytest.raises(HrnError, match=r"wrong checksum.*put a copy at"):
        fetch(remote, FOLDER)
    assert fetch(server.offer("a.bin", CONTENT), FOLDER).read_bytes() == CONTENT


def test_a_web_page_or_an_error_in_place_of_the_file(server):
    remote = server.offer("a.bin", CONTENT)
    server.content_type = "text/html; charset=utf-8"
    with pytest.raises(HrnError, match=r"web page.*put a copy at"):
        fetch(remote, FOLDER)
    server.files.clear()
    with pytest.raises(HrnError, match=r"404.*put a copy at"):
        fetch(remote, FOLDER)


def test_a_users_copy_is_checked_and_never_deleted(server):
    remote, copy = server.offer("a.bin", CONTENT), Path("a.bin")
    copy.write_bytes(b"other")
    with pytest.raises(HrnError, match="wrong checksum"):
        fetch(remote, Path())
    assert copy.read_bytes() == b"other"
    copy.write_bytes(CONTENT)
    assert (fetch(remote, Path()), server.starts) == (copy, [])


def test_runs_at_the_same_time_download_once(server):
    remote = server.offer_archive("set.tgz", {"set/a.txt": b"a", "stray.txt": b"b"})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch_folder, [remote] * 3, [FOLDER / "set"] * 3))
    assert list(FOLDER.rglob("*.txt")) == [FOLDER / "set/a.txt"]
    assert server.starts == [0]


def test_a_member_that_escapes_its_folder(server):
    remote = server.offer_archive("set.tgz", {"set/a.txt": b"a", "../escaped.txt": b"b"})
    with pytest.raises(HrnError, match="Could not unpack"):
        fetch_folder(remote, FOLDER / "set")
    assert not list(Path().rglob("*.txt"))
    assert not (FOLDER / "set").exists()
