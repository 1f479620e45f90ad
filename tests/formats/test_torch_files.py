import argparse
import collections
import datetime
import decimal
import fractions
import io
import os
import pathlib
import pickle
import random
import struct
import tarfile
import types
import uuid
import warnings
import zipfile

import numpy as np
import pytest
import torch
from support import check, close, normal

from weftgrad import GlobalCounters, Tensor, dtypes, nn
from weftgrad.errors import FormatError
from weftgrad.formats import pickles
from weftgrad.nn.state import load_state_dict, safe_save, torch_load

TORCH_NAMES = {
    "fp8e4m3": "float8_e4m3fn",
    "fp8e5m2": "float8_e5m2",
    "fp8e4m3fnuz": "float8_e4m3fnuz",
    "fp8e5m2fnuz": "float8_e5m2fnuz",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my modèle.pt"


@pytest.fixture(params=["zip", "legacy"])
def save(request, path):
    def save(thing, **options):
        with path.open("wb") as file:
            torch.save(
                thing, file, _use_new_zipfile_serialization=request.param == "zip", **options
            )
        return path

    return save


def same(got, want):
    if isinstance(want, torch.Tensor):
        assert f"torch.{got.dtype.name}" == str(want.dtype)
        check(got, want)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        assert isinstance(got, list) == isinstance(want, list)
        for ours, theirs in zip(got, want, strict=True):
            same(ours, theirs)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert got == want and isinstance(want, type(got) | np.generic)


def refused(path, cause):
    with pytest.raises(FormatError, match=rf"^cannot read .*my modèle\.pt: .*{cause}.*$"):
        torch_load(path)


def test_every_dtype_bit_for_bit(save, path):
    theirs = {}
    for dtype in dtypes.all:
        bits = np.random.default_rng(0).integers(
            0, 2 if dtype is dtypes.bool else 256, 64, np.uint8
        )
        flat = torch.tensor(bits).view(getattr(torch, TORCH_NAMES.get(dtype.name, dtype.name)))
        theirs[dtype.name] = flat.reshape(2, -1), flat.new_empty(0, 3), flat.dtype, bits
    for name, (matrix, empty, dtype, bits) in torch_load(save(theirs)).items():
        assert matrix.dtype is empty.dtype is dtype is getattr(dtypes, name)
        assert (matrix.shape, empty.shape) == (theirs[name][0].shape, (0, 3))
        safe_save({"x": matrix}, path)
        assert path.read_bytes().endswith(bits.tobytes())


def test_strides_and_offsets(save):
    x = torch.tensor(normal(2, 3, 4, 5))
    views = [x.permute(2, 0, 3, 1), x, x[1, 1:, ::2], x[1, 2, 3, 4], x[0, 0].diagonal(), x[:, :0]]
    views += [x[:, :1].expand(2, 7, 4, 5), x[0, 0, 0, 1].expand(3), x.flatten().unfold(0, 9, 2)]
    views += [x.contiguous(memory_format=torch.channels_last), x.as_strided((3, 3), (2, 3), 5)]
    views += [x.as_strided((1, 120), (999, 1)), x.clone()[1], x.clone().expand(2, -1, -1, -1, -1)]
    same(torch_load(save(views)), views)


def test_random_layouts(path):
    rng, flat, views = random.Random(0), torch.arange(400, dtype=torch.int16), []
    for _ in range(25):
        rank = rng.randrange(1, 5)
        shape, strides = rng.choices(range(1, 5), k=rank), rng.choices(range(20), k=rank)
        views.append(flat.as_strided(shape, strides, rng.randrange(50)))
    torch.save(views, path)
    same(torch_load(path), views)


def test_a_lazy_negation_is_applied(save):
    negated = torch.tensor([1.0, -2.0])._neg_view()
    assert torch_load(save(negated)).tolist() == [-1, 2]


def test_shared_storage_stays_shared_and_the_file_is_not_written(save):
    x = torch.arange(12.0).reshape(3, 4)
    path = save({"column": x[:, 1], "x": x, "again": x, "tied": x.detach(), "T": x.T})
    original, ours, theirs = path.read_bytes(), torch_load(path), torch.load(path)
    assert ours["x"] is ours["again"]
    for loaded in (ours, theirs):
        loaded["column"] += 100
        loaded["T"][2] = -1
    same(ours, theirs)
    assert path.read_bytes() == original


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_training_scripts_save_beside_their_weights(save, protocol):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    moment = datetime.datetime(2024, 2, 29, 23, 5, 1, 7)
    kept = [
        *(pathlib.Path("runs/ü 1"), pathlib.PureWindowsPath("C:/data"), uuid.UUID(int=7)),
        *(moment, moment.replace(tzinfo=zone), moment.date(), moment.time(), moment - moment.min),
        *(decimal.Decimal("0.1"), fractions.Fraction(1, 3), range(2, 9, 3), slice(None, 4)),
        *(collections.deque([1.5, 2.5], maxlen=9), types.SimpleNamespace(lr=0.1), np.float32, int),
        random.Random(0).getstate(),
    ]
    converted = [
        (torch.__version__, str(torch.__version__)),
        (torch.strided, "torch.strided"),
        (collections.defaultdict(float, loss=1.0), {"loss": 1.0}),
        (np.str_("cat"), "cat"),
    ]
    pairs = [*zip(kept, kept, strict=True), *converted]
    saved = [np.array(["cat", "größe"]), *(given for given, _ in pairs)]
    classes, *loaded = torch_load(save(saved, pickle_protocol=protocol))
    assert classes.tolist() == ["cat", "größe"]
    assert list(map(repr, loaded)) == [repr(want) for _, want in pairs]


def test_a_changed_byte_in_a_tensor_is_noticed(path):
    torch.save(torch.full((64,), 7, dtype=torch.uint8), path)
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\7" * 63 + b"\6"))
    with pytest.raises(FormatError, match="the checksum of 'data/0' is wrong"):
        torch_load(path)


def test_a_zip_file_is_mapped_only_on_request(path):
    torch.save({"x": torch.ones(1 << 20)}, path)
    before = GlobalCounters.mem_used
    mapped = torch_load(path, mmap=True)
    assert GlobalCounters.mem_used <= before and mapped["x"].shape == (1 << 20,)
    del mapped
    copied = torch_load(path)
    torch.save({}, path)  # torch cuts the file short, in place.
    assert copied["x"].numpy().all()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_training_checkpoint(save, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.tensor(normal(5, 3))).square().sum().backward()
    optimizer.step()
    tagged, labelled = torch.ones(2), torch.nn.Parameter(torch.ones(3))
    tagged.note = labelled.note = "an attribute"
    saved = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "parameters": [*model.parameters(), tagged, labelled],
        "random": (torch.get_rng_state(), random.getstate(), np.random.RandomState(0).get_state()),
        "best": np.float32(0.5),
        "arrays": [np.asfortranarray(normal(2, 3)), np.arange(3, dtype=">i2"), np.zeros((0, 2))],
        "history": collections.defaultdict(list, loss=[1.5, float("inf")]),
        "größe": {(1, "a"): {1, 2}, None: frozenset([3]), 2**70: [b"\xff", b"", True, 1j]},
        "bytes": bytearray(b"\x80"),
    }
    others = argparse.Namespace(lr=0.1), torch.Size([2, 3]), torch.device("cuda", 1)
    got, (arguments, *rest) = torch_load(save((saved, others), pickle_protocol=protocol))
    saved["arrays"][1], got["arrays"][1] = (x["arrays"][1].tolist() for x in (saved, got))
    same(got, saved)
    assert vars(arguments) == {"lr": 0.1} and rest == [(2, 3), "cuda:1"]


def test_a_model_gives_torchs_results_from_each_kind_of_source(save):
    theirs, x = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), normal(1, 2, 4, 4)
    path = save(theirs.state_dict())
    for source in (path, str(path), Tensor(path)):
        load_state_dict(ours := nn.Conv2d(2, 3, 2), torch_load(source), verbose=False)
        close(ours(Tensor(x)), theirs(torch.tensor(x)))


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def test_the_tar_format_which_torch_reads_but_no_longer_writes(path):
    def pickled(*things):
        return b"".join(pickle.dumps(thing, 2) for thing in things)

    def tensor(key, storage, shape, strides, start):
        numbers = struct.pack(f"<{2 * len(shape) + 2}q", len(shape), *shape, *strides, start)
        return pickled((key, storage, torch.FloatTensor)) + numbers

    storages = pickled(2, (1, "cpu", torch.FloatStorage)) + struct.pack("<q12f", 12, *range(12))
    storages += pickled((2, "cpu", torch.LongStorage)) + struct.pack("<3q", 2, -5, 2**40)
    storages += pickled([(3, 1, 4, 6)])
    tensors = pickled(3) + tensor(10, 1, (4, 3), (1, 4), 0) + tensor(11, 2, (2,), (1,), 0)
    tensors += tensor(12, 3, (2,), (2,), 1)
    parameter = b"ctorch.nn.parameter\nParameter\n)R(U\x0210QNN\x88\x89tb"
    objects = b"\x80\x02](" + parameter + b"U\x0211QU\x0212Qe."
    write_tar(path, {"storages": storages, "tensors": tensors, "pickle": objects})
    with warnings.catch_warnings(action="ignore"):
        want = torch.load(path, weights_only=False)
    assert want[2].tolist() == [5, 7]
    same(torch_load(path), want)


def rezip(path, change=lambda members: None, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"m/{name}", data)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_another_tool_zipped_again(path, method):
    torch.save(saved := [torch.tensor(normal(3, 4)).T, torch.arange(5)], path)
    same(torch_load(rezip(path, method=method)), saved)


# ---- What is refused ----


def test_nothing_runs(save, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    refused(save({"x": torch.ones(1), "y": MakesFolder()}), r"needs posix\.mkdir")
    assert not (tmp_path / "made").exists()
    refused(save(torch.nn.Linear(1, 1)), r"torch\.nn\.modules\.linear\.Linear.*state_dict")
    refused(save(np.array([None])), "only NumPy arrays of numbers")


def test_complex_tensors_and_their_lazy_conjugates(save):
    z = torch.tensor([1 + 2j, -3j])
    found = torch_load(save([z, z.conj(), z.cdouble()[1:]]))
    assert [x.tolist() for x in found] == [[1 + 2j, -3j], [1 - 2j, 3j], [-3j]]


@pytest.mark.filterwarnings("ignore")  # torch warns of its own experimental and deprecated kinds.
def test_kinds_of_tensor_that_weftgrad_lacks(save):
    x = torch.ones(2)
    kinds = {
        "complex32": x.chalf(),
        "sparse": x.to_sparse(),
        "quantised": torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        "meta": x.to("meta"),
        "float8_e8m0fnu": x.to(torch.float8_e8m0fnu),
    }
    for kind, tensor in kinds.items():
        refused(save({"x": tensor}), f"holds {kind} tensors, which weftgrad lacks")


def test_limits(save, monkeypatch):
    nested = []
    for _ in range(90):
        nested = [nested, nested]  # As a tree, this would never end.
    loaded = torch_load(save(nested))
    assert loaded[0] is loaded[1]
    for _ in range(20):
        nested = [nested]
    refused(save(nested), "nested over 100 deep")
    (cycle := []).append(cycle)
    refused(save(cycle), "contains itself")
    monkeypatch.setattr(pickles, "MOST_INSTRUCTIONS", 1000)
    refused(save(list(range(1000))), "limit of 1,000 instructions")


def replaced(old, new):
    def change(members):
        assert members["data.pkl"].count(old) == 1
        members["data.pkl"] = members["data.pkl"].replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.pop("data/0"), "storage '0' is missing"),
        (lambda m: m.update({"data/0": bytes(20)}), "has 20 bytes, and not 24"),
        (lambda m: m.pop("data.pkl"), "no data.pkl"),
        (lambda m: m.update({"byteorder": b"big"}), "big-endian"),
        (lambda m: m.update({"constants.pkl": b"."}), "TorchScript"),
        (lambda m: m.update({"data.pkl": b"\x8e" + struct.pack("<Q", 2**60)}), "truncated"),
        (replaced(b"K\2K\3\x86", b"J\0\0\0\x7fK\3\x86"), "but its storage has 6"),
        (replaced(b"K\3K\1\x86", b"K\3J\xff\xff\xff\xff\x86"), "no valid shape and strides"),
    ],
)
def test_an_inconsistent_file(path, change, cause):
    torch.save(torch.ones(2, 3), path)
    refused(rezip(path, change), cause)


def test_the_pickles_checksum_is_checked_if_it_has_one(path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"epoch": 3}, path)
    assert torch_load(path) == {"epoch": 3}
    torch.save({"epoch": 3}, path)
    path.write_bytes(path.read_bytes().replace(b"epoch", b"epoca"))
    refused(path, "checksum of 'data.pkl' is wrong")


def test_other_files(path):
    safe_save({"x": Tensor([1])}, path)
    refused(path, r"not a PyTorch file, but a safetensors file \(use safe_load\)")
    write_tar(path, {"notes.txt": b"hello"})
    refused(path, "a tar archive, but torch.save did not")
    for contents, cause in {
        pickle.dumps({"x": 1}): "a plain pickle",
        b"<html><body>Sign in": "web page",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS",
        b"Entry not found": "not a PyTorch file",
    }.items():
        path.write_bytes(contents)
        refused(path, cause)


def test_truncations_are_refused_and_no_change_of_a_byte_crashes(save):
    path = save({"a": torch.ones(2, 3).T, "b": [torch.tensor(True), np.ones(1)]})
    good, rng = path.read_bytes(), random.Random(0)
    for i in range(0, len(good), 2):
        with pytest.raises(FormatError):
            torch_load(Tensor(good[:i]))
        try:
            torch_load(Tensor(good[:i] + bytes([rng.randrange(256)]) + good[i + 1 :]))
        except FormatError as error:
            assert "\n" not in str(error)
