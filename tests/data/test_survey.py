from pathlib import Path

import pytest

from hrn.data.read import read_collection
from hrn.errors import HrnError
from hrn.files import cache_dir
from hrn.images import digests
from hrn.images.photo import Photo


@pytest.fixture
def opened(table, monkeypatch):
    """Read a table of three photos as a new process would, and say which of them were decoded."""
    data, names, open_photo = table("label", "a", "b", "b"), [], Photo.decode

    def recording(photo, size):
        names.append(Path(photo.name).name)
        return open_photo(photo, size)

    def read():
        names.clear()
        monkeypatch.setattr(digests, "_by_stamp", {})
        read_collection(data=data)
        return sorted(names)

    monkeypatch.setattr(Photo, "decode", recording)
    return read


def test_only_changed_photos_are_opened_again(opened, save):
    assert len(opened()) == 3
    assert opened() == []
    save("1.png", 9)
    assert opened() == ["1.png"]
    Path("2.png").write_bytes(b"")
    with pytest.raises(HrnError, match="empty"):
        opened()


def test_known_photos_have_fingerprints_without_being_read(opened, monkeypatch):
    path = Path("0.png").absolute()
    expected = digests.digest(path.read_bytes())
    opened()
    opened()
    monkeypatch.delattr(Path, "read_bytes")
    assert Photo(path).fingerprint() == expected


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:900], lambda data: data[:900] + bytes(9) + data[909:]],
)
def test_a_damaged_cache_is_made_again(damage, opened):
    opened()
    (file,) = cache_dir().rglob("*.npz")
    file.write_bytes(damage(file.read_bytes()))
    assert len(opened()) == 3
    assert opened() == []


def test_a_cache_that_cannot_be_written_stops_nothing(opened, monkeypatch, caplog):
    monkeypatch.setenv("HRN_CACHE_DIR", "labels.csv")
    assert len(opened()) == 3
    assert "checked again next time" in caplog.text


def test_a_table_far_from_its_photos_gets_one_message():
    Path("labels.csv").write_text(
        "image,label\n" + "".join(f"{n}.jpg,{n % 2}\n" for n in range(300))
    )
    with pytest.raises(HrnError, match=r"^labels\.csv: None of the 300 photos exists"):
        read_collection(data="labels.csv")
