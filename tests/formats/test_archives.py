import gzip
import io
import random
import tarfile
import zipfile

import pytest

from weftgrad import Tensor
from weftgrad.errors import DTypeError, FormatError
from weftgrad.formats import archives
from weftgrad.nn.state import TensorIO, tar_extract, zip_extract

FILES = {"a b/größe.txt": b"hello", "empty": b"", "long" * 40: bytes(range(256)) * 3}


def zipped(method=zipfile.ZIP_STORED, files=FILES):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.mkdir("a b")
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def tarred(files=FILES, links=(), **options):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", **options) as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    return stream.getvalue()


def contents(tensors):
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


ARCHIVES = {
    "zip": (zip_extract, zipped()),
    "deflated": (zip_extract, zipped(zipfile.ZIP_DEFLATED)),
    "tar": (tar_extract, tarred()),
    "gnu": (tar_extract, tarred(format=tarfile.GNU_FORMAT)),
    "tar.gz": (tar_extract, gzip.compress(tarred())),
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_each_kind_of_archive_and_source(kind, tmp_path):
    extract, data = ARCHIVES[kind]
    (path := tmp_path / "an archivé").write_bytes(data)
    for source in (path, str(path), Tensor(data)):
        assert contents(extract(source)) == FILES


def test_links_and_empty_archives():
    links = [("hard", tarfile.LNKTYPE, "a"), ("soft", tarfile.SYMTYPE, "a")]
    assert contents(tar_extract(Tensor(tarred({"a": b"x"}, links)))) == {"a": b"x", "hard": b"x"}
    assert tar_extract(Tensor(tarred({}))) == zip_extract(Tensor(zipped(files={}))) == {}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_a_truncated_archive_is_refused_and_a_damaged_one_does_not_crash(kind):
    (extract, data), rng = ARCHIVES[kind], random.Random(0)
    size = len(data.rstrip(b"\0"))
    for i in range(0, size, 16 if size > 2000 else 1):
        with pytest.raises(FormatError):
            extract(Tensor(data[:i]))
        try:
            found = contents(extract(Tensor(data[:i] + rng.randbytes(1) + data[i + 1 :])))
        except FormatError:
            continue
        if kind not in ("tar", "gnu"):  # They have no checksums of their data.
            assert set(found.values()) <= set(FILES.values())


def test_a_damaged_header_does_not_pass_for_the_end():
    data = bytearray(tarred({"a": b"x", "b": b"y"}))
    data[1024] ^= 1
    with pytest.raises(FormatError, match="no valid header at 1,024"):
        tar_extract(Tensor(data))


def test_the_wrong_kind_of_archive():
    with pytest.raises(FormatError, match="not a tar archive, but a zip archive"):
        tar_extract(Tensor(zipped()))
    with pytest.raises(FormatError, match="not a zip archive, but a tar archive"):
        zip_extract(Tensor(tarred()))
    with pytest.raises(FormatError, match="other than deflate"):
        zip_extract(Tensor(zipped(zipfile.ZIP_BZIP2)))


def test_the_limit_on_unpacking(monkeypatch):
    files = {"zeros": bytes(1 << 21)}
    packed = {zip_extract: zipped(zipfile.ZIP_DEFLATED, files)}
    packed[tar_extract] = gzip.compress(tarred(files))
    for extract, data in packed.items():
        assert contents(extract(Tensor(data))) == files
    monkeypatch.setattr(archives, "MOST_UNPACKED_BYTES", 1 << 20)
    for extract, data in packed.items():
        with pytest.raises(FormatError, match="unpacks to more than 1,048,576 bytes"):
            extract(Tensor(data))


def test_tensor_io_behaves_as_a_file():
    data = b"one\ntwo\n\nthree"
    steps = [
        lambda f: f.read(2),
        lambda f: (f.readline(), f.readline(2), f.tell()),
        lambda f: (f.readinto(buffer := bytearray(3)), buffer),
        lambda f: (f.seek(-2, io.SEEK_END), f.read(2**60), f.read()),
        lambda f: (f.seek(99), f.read(1), f.readline()),
        lambda f: (f.seek(1), f.seek(2, io.SEEK_CUR), list(f)),
    ]
    ours, theirs = TensorIO(Tensor(data)), io.BytesIO(data)
    assert [step(ours) for step in steps] == [step(theirs) for step in steps]
    assert not ours.writable()
    with pytest.raises(OSError, match="cannot seek"):
        ours.seek(-1)
    with pytest.raises(DTypeError, match="vector of uint8"):
        TensorIO(Tensor([1.0]))
    with zipfile.ZipFile(TensorIO(Tensor(zipped()))) as archive:
        assert archive.read("a b/größe.txt") == b"hello"
