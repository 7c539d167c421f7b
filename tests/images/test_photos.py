import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin

from hrn.errors import HrnError
from hrn.images.finding import find_photos
from hrn.images.photo import Photo
from hrn.limits import LIMITS


def difference(a, b):
    assert (a.mode, a.size) == ("RGB", b.size)
    return np.abs(np.asarray(a, float) - np.asarray(b.convert("RGB"))).mean()


def turned_left():
    """The tag of a photo that is stored turned to the left."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@pytest.mark.parametrize("name", ["a.JPG", "a.jpeg", "a.png", "a.webp", "a.tiff", "a.bmp"])
def test_formats(name, picture):
    picture(0).save(name)
    assert difference(Photo(name).open(), picture(0)) < 10


def test_content_decides_the_format(picture):
    picture(0).save("a.jpg", format="PNG")
    assert difference(Photo("a.jpg").open(), picture(0)) == 0


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_exif_rotation(name, picture):
    picture(0).transpose(Image.Transpose.ROTATE_90).save(name, exif=turned_left())
    assert difference(Photo(name).open(), picture(0)) < 10
    assert difference(Photo(Image.open(name)).open(), picture(0)) < 10


def test_heic_is_read_and_turned_once(picture):
    """The file holds this picture, stored turned to the left."""
    assert (
        difference(Photo(Path(__file__).with_name("turned.heic")).open(), picture(0, (96, 64))) < 6
    )


def test_a_mistyped_exif_tag_does_not_stop_the_turn(picture):
    """Its XResolution is text, which Pillow cannot write back."""
    tags = struct.pack("<H HHII HHI4s I", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
    stored = picture(0).transpose(Image.Transpose.ROTATE_90)
    stored.save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert difference(Photo("a.jpg").open(), picture(0)) < 10


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_exif_that_cannot_be_parsed_is_ignored(name, picture):
    picture(0).save(name, exif=b"Exif\0\0not a TIFF header")
    assert difference(Photo(name).open(), picture(0)) < 10


def test_large_xmp_is_ignored(picture):
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    picture(0).save("a.png", pnginfo=chunks)
    assert difference(Photo("a.png").open(), picture(0)) == 0


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("lost", [2, 200])
def test_a_jpeg_that_is_cut_short_shows_what_it_has(lost, progressive, picture):
    picture(0, (192, 128)).save("a.jpg", progressive=progressive)
    image, _, truncated = Photo(Path("a.jpg").read_bytes()[:-lost]).decode()
    assert truncated
    assert difference(image.crop((0, 0, 192, 96)), picture(0, (192, 128)).crop((0, 0, 192, 96))) < 5


@pytest.mark.parametrize("size", [None, 20])
def test_a_box_is_cut_from_the_upright_photo(size):
    image = Image.new("RGB", (800, 400), "red")
    image.paste("blue", (600, 0, 800, 100))
    image.transpose(Image.Transpose.ROTATE_90).save("a.jpg", exif=turned_left())
    box = Photo("a.jpg", box=(0.75, 0, 0.25, 0.25)).open(size)
    assert box.width == 2 * box.height >= 2 * (size or 100)
    assert difference(box, Image.new("RGB", box.size, "blue")) < 10


@pytest.mark.parametrize(("mode", "name"), [("L", "a.jpg"), ("P", "a.png"), ("CMYK", "a.jpg")])
def test_colour_modes(mode, name, picture):
    stored = picture(0).convert(mode)
    stored.save(name, quality=95)
    assert difference(Photo(name).open(), stored) < 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(mode):
    Image.new(mode, (4, 4)).save("a.png", **({"transparency": 0} if mode == "P" else {}))
    assert Photo("a.png").open().getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bits_are_scaled(name, picture):
    grey = picture(0).convert("L")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(name)
    assert difference(Photo(name).open(), grey) == 0


def test_a_colour_profile_is_applied_unless_it_is_broken():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = srgb.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    swapped = renamed.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    for profile, colour in [(swapped, "blue"), (b"broken", "red")]:
        Image.new("RGB", (4, 4), "red").save("a.png", icc_profile=profile)
        assert difference(Photo("a.png").open(), Image.new("RGB", (4, 4), colour)) < 2


@pytest.mark.parametrize(
    "convert", [np.uint8, np.int64, np.float32, lambda a: a / 255, lambda a: np.uint16(a) * 257]
)
def test_arrays(convert, picture):
    assert difference(Photo(convert(np.asarray(picture(0)))).open(), picture(0)) == 0


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.zeros((3, 8, 8)), r"shape is \(3, 8, 8\)"), (np.full((8, 8), -1.0), "values run from")],
)
def test_arrays_that_are_no_picture(array, cause):
    with pytest.raises(HrnError, match=cause):
        Photo(array).open()


def test_a_callers_image_is_shared_by_threads_and_left_alone(picture):
    picture(0).save("a.png", exif=turned_left())
    with Image.open("a.png") as image, ThreadPoolExecutor(4) as pool:
        sizes = set(pool.map(lambda _: Photo(image).open().size, range(16)))
        assert (sizes, image.size) == ({(32, 48)}, (48, 32))


def test_a_large_jpeg_is_never_decoded_whole(picture, monkeypatch):
    picture(0, (2400, 1600)).save("a.jpg")
    decoded, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda self: decoded.add(self.size) or load(self)
    )
    assert Photo("a.jpg").open(200).size == (300, 200)
    assert decoded == {(300, 200)}


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("size", [None, 23, 50, 95, 100, 1000])
def test_the_banner_goes_and_no_side_falls_below_the_size(name, size):
    image = Image.new("L", (600, 400))
    image.paste(255, (0, 380, 600, 400))
    image.save(name)
    opened = Photo(name, banner=20).open(size)
    assert min(opened.size) >= min(size or 380, 380)
    assert opened.width / opened.height == pytest.approx(600 / 380, rel=0.05)
    assert np.asarray(opened)[-1].max() < 128


def test_degradation_samples_the_original_pixels(picture):
    picture(0, (400, 200)).save("a.jpg")
    expected = Image.open("a.jpg").resize((100, 50), Image.Resampling.NEAREST)
    assert difference(Photo("a.jpg", degraded=True).open(40), expected) == 0


@pytest.mark.parametrize(
    ("keep", "cause"),
    [(slice(0), "empty"), (slice(630), "damaged .*truncated"), (slice(9, None), "not a photo")],
)
def test_unreadable_files_name_the_cause(keep, cause, save):
    path = save("a.jpg", 0)
    path.write_bytes(path.read_bytes()[keep])
    with pytest.raises(HrnError, match=rf"a\.jpg.*{cause}"):
        Photo(path).open(8)


@pytest.mark.parametrize("use", [Photo.open, Photo.fingerprint])
def test_a_missing_file(use):
    with pytest.raises(HrnError, match=r"gone\.jpg: there is no such file"):
        use(Photo("gone.jpg"))


def test_too_many_pixels(save, monkeypatch):
    monkeypatch.setitem(LIMITS, "pixels", 1000)
    with pytest.raises(HrnError, match=r"a\.png has more than 1,000 pixels"):
        Photo(save("a.png", 0)).open()


def test_fingerprints_follow_the_content(save, picture):
    path = save("a.bmp", 0)
    before = Photo(path).fingerprint()
    assert len(before) == 16
    assert Photo(shutil.copy(path, "b.bmp")).fingerprint() == before
    others = [Photo(path, banner=2), Photo(path, degraded=True), Photo("b.bmp", 2, True)]
    assert len({before, *map(Photo.fingerprint, others)}) == 4
    picture(1).save(path)
    assert Photo(path).fingerprint() != before
    assert Photo(picture(0)).fingerprint() == Photo(np.asarray(picture(0))).fingerprint()
    assert Photo(picture(0)).fingerprint() != Photo(picture(1)).fingerprint()


def test_find_photos(save, picture):
    for name in ["b/2.JPG", "b/1.png", "a.jpg", "._a.jpg", "__MACOSX/a.jpg", ".git/a.jpg"]:
        save(f"in/{name}", 0)
    for name in [".DS_Store", "Thumbs.db", "notes.txt"]:
        Path("in", name).touch()
    Path("in/b/loop").symlink_to(Path("in").absolute())
    items = ["in", Path("gone.jpg"), picture(0), np.zeros((2, 4, 4, 3))]
    assert [photo.name for photo in find_photos(items)] == [
        *("in/a.jpg", "in/b/1.png", "in/b/2.JPG", "gone.jpg", "<image>", "<array>", "<array>")
    ]
    assert [photo.name for photo in find_photos("in/a.jpg")] == ["in/a.jpg"]


@pytest.mark.parametrize(("item", "cause"), [(".", "holds no photos"), (3, "3 is not a photo")])
def test_find_photos_refuses(item, cause):
    with pytest.raises(HrnError, match=cause):
        list(find_photos([item]))


def test_heavy_libraries_are_imported_only_when_needed():
    script = (
        "import sys, hrn.images.photo; assert 'pandas' not in sys.modules\n"
        "import hrn.data.checks, hrn.data.readers.benchmarks\n"
        "print(*{'torch', 'scipy', 'openpyxl', 'pillow_heif'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_pillow_is_left_as_it_was():
    script = """
import io, sys, warnings
from PIL import Image, ImageFile, PngImagePlugin as png
Image.init()
Image.MAX_IMAGE_PIXELS = 10
def state():
    limits = Image.MAX_IMAGE_PIXELS, png.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES
    return limits, list(Image.OPEN), [rule for rule in warnings.filters if "PIL" in str(rule)]
before = state()
from hrn.images.photo import Photo
Image.new("L", (9, 9)).save(file := io.BytesIO(), "TIFF")
assert Photo(file.getvalue()).open().size == (9, 9) and Photo(sys.argv[1]).open()
assert state() == before
"""
    subprocess.check_call([sys.executable, "-c", script, Path(__file__).with_name("turned.heic")])
