import os
import socket
import threading
from pathlib import Path

import pytest
from runtimes import WINDOWS, windows_only
from support import run_python

from weftgrad.errors import DeviceError, DeviceWarning
from weftgrad.runtime import cache, device
from weftgrad.support import atomic, download, settings, system


def test_cores_and_caches_are_plausible():
    assert 1 <= system.usable_cores(1) <= os.cpu_count() and system.usable_cores(10_000) == 1
    first, second = map(system.cache_bytes, (1, 2))
    if first or WINDOWS:  # A virtual machine may not tell Linux.
        assert 16 << 10 <= first < second <= 32 << 20


@windows_only
def test_cores_are_counted_within_the_affinity_mask():
    source = """
        import ctypes
        from weftgrad.support.system import usable_cores
        process, mask = ctypes.c_void_p(-1), ctypes.c_size_t(1)
        assert ctypes.windll.kernel32.SetProcessAffinityMask(process, mask)
        print(usable_cores(1))"""
    assert run_python(source) == "1\n"


@windows_only
def test_two_threads_of_a_core_count_once(monkeypatch):
    records = [(0b11, 0, 0, 0, 0), (0b11, 2, 1, 64 << 10, 1), (0b11, 2, 1, 48 << 10, 2)]
    monkeypatch.setattr(system, "_processor_records", lambda: records)
    assert system.usable_cores(1) == 1 and system.cache_bytes.__wrapped__(1) == 48 << 10


def test_paths_that_leave_a_folder():
    assert all(map(system.leaves_folder, ["/x", "..", "a/../../x"]))
    assert not any(map(system.leaves_folder, ["x", "./x", "a/b..c", "..x"]))
    for name in r"..\x", r"\x", r"C:\x", "C:x", "C:/x", "x:stream", ".. /x", r"\\?\C:\x":
        assert system.leaves_folder(name) == WINDOWS, name


def test_a_port_that_a_server_has_cannot_be_taken():
    with socket.socket() as first, socket.socket() as second:
        for listener in first, second:
            system.allow_quick_restart(listener)
            # The option itself, since Wine need not treat a second bind as Windows does.
            assert bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)) != WINDOWS
        first.bind(("127.0.0.1", 0))
        first.listen()
        with pytest.raises(OSError):
            second.bind(first.getsockname())


def test_a_save_waits_for_a_reader_of_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("rb") as reader:
        with atomic.replacing(path) as partial:
            partial.write_bytes(b"new")
            (timer := threading.Timer(0.05, reader.close)).start()
        timer.join()
    assert path.read_bytes() == b"new" and os.listdir(tmp_path) == ["file"]


@windows_only
def test_a_file_that_stays_open_is_left_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "REPLACE_SECONDS", 0.1)
    (path := tmp_path / "file").write_bytes(b"old")
    refused = pytest.raises(PermissionError, match=r"read-only, open, or .*file'")
    with path.open("rb"), refused, atomic.replacing(path) as partial:
        partial.write_bytes(b"new")
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["file"]


def test_the_cache_is_written_and_pruned_around_an_entry_that_is_open(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    older, newer = "0" * 40, "1" * 40
    for key in older, newer:
        cache.save(key, 1)
    os.utime(settings.cache_folder() / older, (0, 0))
    with (settings.cache_folder() / newer).open("rb"):
        cache.save(newer, 1)
        assert cache.load(newer) == 1
        monkeypatch.setattr(cache, "MOST_BYTES", 0)
        cache._prune(settings.cache_folder())
    assert os.listdir(settings.cache_folder()) == [newer] * WINDOWS


def test_a_download_with_a_slash_in_its_name_is_not_put_in_the_cache():
    assert download._place_for("https://x", "a/b", None, False) == Path("a", "b")


@windows_only
def test_cuda_is_tried_if_its_driver_is_in_the_systems_folder(monkeypatch):
    (driver,) = device.DRIVER_FILES["CUDA"]
    assert Path(driver) == Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll")
    tried = []

    def refuse(_, name):
        tried.append(name)
        raise DeviceError("it has no card")

    monkeypatch.setattr(type(device.Device), "__getitem__", refuse)
    monkeypatch.setattr(os.path, "lexists", driver.__eq__)
    with pytest.warns(DeviceWarning, match="not NVIDIA's GPU: it has no card"):
        assert device.Device._find_preferred() == "CPU" and tried == ["CUDA"]
