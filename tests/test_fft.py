"""Fourier transforms at every length and size. `tensor/test_table.py` compares each with torch."""

import math

import numpy as np
import pytest
import torch
from operations import x, z
from support import check, close, stored, supported_isas

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, fft
from weftgrad.errors import DTypeError, ShapeError


def assert_accurate(got, want):
    error = np.linalg.norm(got.numpy() - want) / np.linalg.norm(want)
    assert error < 6 * np.finfo(got.numpy().dtype).eps


@pytest.mark.slow(keep=4, sample=24)
@pytest.mark.parametrize(
    "n", [*range(2, 40), 49, 121, 169, 256, 343, 961, 1022, 2310, 9973, 65537, 3**11]
)
def test_each_length(n):
    isas, rows = supported_isas(), (1, 5, 17, 35)[n % 4] if n < 10_000 else 1
    a = z(rows, n).astype("D" if n % 3 == 0 else "F")
    with Context(CPU_ISA=isas[n % len(isas)]):
        assert_accurate(fft.fft(stored(a)), np.fft.fft(a.astype("D")))
        assert_accurate(fft.ifft(stored(a.T), dim=0), np.fft.ifft(a.T.astype("D"), axis=0))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("n", [15, 16, 18, 20, 32, 34, 62, 75, 400, 1024, 1922, 6000])
def test_each_length_of_a_real_signal(n):
    isas, a = supported_isas(), x(19, n).astype("d" if n % 3 == 0 else "f")
    with Context(CPU_ISA=isas[n % len(isas)]):
        assert_accurate(half := fft.rfft(stored(a)), np.fft.rfft(a.astype("d")))
        assert_accurate(fft.ifft(stored(a.T), dim=0), np.fft.ifft(a.T.astype("d"), axis=0))
        assert_accurate(fft.rfft(stored(a[:, 3:]), n), np.fft.rfft(a[:, 3:].astype("d"), n))
    assert not half.numpy()[:, 0].imag.any()


@pytest.mark.parametrize("n", [4096, 4099])
def test_the_work_is_n_log_n_even_for_a_prime(n):
    signal = stored(z(16, n))
    GlobalCounters.reset()
    fft.fft(signal).realize()
    assert GlobalCounters.global_ops < 16 * 60 * n * math.log2(n)


def test_rows_do_not_affect_each_other():
    a = z(20, 12)
    a[3, 5], a[7] = np.nan, 1e30
    got, others = fft.fft(Tensor(a)).numpy(), np.r_[:3, 4:7, 8:20]
    close(got[others], np.fft.fft(a[others]))
    assert np.isnan(got[3]).all()


def test_in_place_and_empty():
    a = stored(z(33, 24))
    close(a.assign(fft.fft(a)), np.fft.fft(z(33, 24)))
    assert fft.rfft(Tensor.zeros(0, 8)).numpy().shape == (0, 5)
    check(fft.fft(Tensor.zeros(2, 0), 3), np.zeros((2, 3)))


def test_one_capture_serves_signals_of_any_length():
    window = fft.hann_window(40)
    power = TinyJit(lambda a: fft.stft(a, 40, 16, window=window).abs().square())
    for samples in (100, 300, 161, 977, 55):
        want = torch.stft(
            torch.tensor(x(2, samples)), 40, 16, 40, torch.hann_window(40), return_complex=True
        )
        close(power(Tensor(x(2, samples))), want.abs().square())
    assert power.replays >= 2


def test_lengths_that_change_are_never_symbolic():
    jitted = TinyJit(fft.rfft)
    for rows, n in ((3, 8), (5, 10), (7, 12), (12, 12), (9, 14)):
        for function in (fft.rfft, jitted):
            close(function(Tensor(x(rows, n))), np.fft.rfft(x(rows, n)))


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_and_windows(n):
    close(fft.fftfreq(n, 0.1), np.fft.fftfreq(n, 0.1))
    close(fft.rfftfreq(n), np.fft.rfftfreq(n))
    close(fft.hann_window(n), torch.hann_window(n))
    close(fft.hamming_window(n, periodic=False), torch.hamming_window(n, periodic=False))


def test_other_dtypes():
    assert {fft.fft(Tensor.ones(4, dtype=t)).dtype for t in ("int32", "half")} == {dtypes.complex64}
    assert fft.irfft(Tensor.ones(4, dtype="double")).dtype is dtypes.float64


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: fft.fft(a, 0), ShapeError, "at least 1 point"),
        (lambda a: fft.fft(a[0, 0]), ShapeError, "needs an axis"),
        (lambda a: fft.fft(a, norm="unit"), ShapeError, "ortho"),
        (lambda a: fft.rfft(a * 1j), DTypeError, "real numbers"),
        (lambda a: fft.irfft(a[:, :1]), ShapeError, "at least 1 point"),
        (lambda a: fft.fftn(a, dim=(0, -2)), ShapeError, "once"),
        (lambda a: fft.fftn(a, (2,), (0, 1)), ShapeError, "once"),
        (lambda a: fft.stft(a, 16, center=False), ShapeError, "no frame of 16"),
        (lambda a: fft.stft(a, 8, window=a[0, :5]), ShapeError, "win_length is 8"),
        (lambda a: fft.istft(a, 8), DTypeError, "complex"),
        (lambda a: fft.istft(a * 1j, 8), ShapeError, "do not fit"),
        (lambda a: fft.istft(a * 1j, 4, 4, 2).numpy(), ShapeError, "covers sample 1"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(x(3, 9)))
