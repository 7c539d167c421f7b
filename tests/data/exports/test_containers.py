from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest

from hrn.data.exports import containers
from hrn.errors import HrnError

GBIF = {
    "occurrence.txt": "gbifID\tspecies\n1\tPica pica\n",
    "multimedia.txt": "gbifID\ttype\tidentifier\n1\tStillImage\ta.jpg\n",
}


def archive(members, compression=ZIP_DEFLATED):
    with ZipFile("export.zip", "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return Path("export.zip")


def test_photos_lie_in_the_archive_or_beside_it(read, rows):
    export = read(archive(GBIF | {"verbatim.txt": "never unpacked"}))
    assert (rows(export), export.base) == (["a.jpg|Pica pica"], Path.cwd())
    assert not list(Path().rglob("verbatim.txt"))
    inside = {f"download/{name}": text for name, text in (GBIF | {"a.jpg": "photo"}).items()}
    export = read(archive(inside | {"__MACOSX/download/._a.jpg": ""}))
    assert (export.base / "a.jpg").read_text() == "photo"


@pytest.mark.parametrize("name", ["../../../out.txt", "a\\..\\..\\out.txt", "{}/out.txt"])
def test_no_member_leaves_its_folder(name, read):
    with pytest.raises(HrnError, match="outside its folder"):
        read(archive(GBIF | {name.format(Path.cwd()): "x"}))
    assert not list(Path().rglob("*.txt"))


def test_archives_that_are_refused(read, monkeypatch):
    monkeypatch.setattr(containers, "_SMALL_BYTES", 1000)
    with pytest.raises(HrnError, match="200 times an archive's own size"):
        read(archive({"occurrence.txt": "0" * 10**6}))
    assert not list(Path().rglob("*.txt"))
    with pytest.raises(HrnError, match="no table of labels"):
        read(archive({"Fox/a.jpg": "photo"}))
    with pytest.raises(HrnError, match="no export"):
        read(archive({"notes.txt": "hello"}))
    with pytest.raises(HrnError, match="unusual compression"):
        read(archive(GBIF, ZIP_BZIP2))
    path = archive(GBIF)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(HrnError, match=r"Could not unpack.*Download it again"):
        read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 5000, "nested over 200 deep"),
        (b'{"images": [\n{"id": 1,}]}', "line 2"),
        (b'{"a": 1}', "is JSON, but none that hrn reads"),
        (b'{"images": 1, "categories": []}', "images: this should be a list"),
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8"),
        (b" " * 10_001, "the most JSON"),
    ],
    ids=range(6),
)
def test_json_that_is_refused(content, message, read, monkeypatch):
    monkeypatch.setattr(containers, "MOST_JSON_BYTES", 10_000)
    Path("e.json").write_bytes(content)
    with pytest.raises(HrnError, match=message):
        read("e.json")
