"""What we take HIP's ABI to be, against a real library and its headers. They need no card.

HIP_INCLUDE may name the folder of another release's headers.
"""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from runtimes import needs

from weftgrad.backends.amd.hip import library
from weftgrad.errors import DeviceError

INCLUDE = Path(os.environ.get("HIP_INCLUDE", "/usr/include"))
# It prints each type in the words of `spelled`.
PROBE = """
#include <hip/hip_runtime_api.h>
#include <cstddef>
#include <iostream>
#include <type_traits>
using namespace std;
template <class T> string spelled() {
  if constexpr (!is_pointer_v<T>) {
    return (is_floating_point_v<T> ? "float" : "int") + to_string(sizeof(T));
  } else if constexpr (is_scalar_v<remove_pointer_t<T>>) {
    return "*" + spelled<remove_pointer_t<T>>();
  } else return "*";
}
template <class R, class... A> void show(const char* name, R (*)(A...)) {
  ((cout << name << " " << spelled<R>()), ..., (cout << " " << spelled<A>())) << endl;
}
#define NAME(f) #f
#define SHOW(f) show(NAME(f), (decltype(&f))nullptr);
#define AT(field) << " " << offsetof(hipDeviceProp_t, field)
int main() {
  SHOW(hipGetDeviceProperties)
  cout << sizeof(hipDeviceProp_t) AT(totalGlobalMem) AT(multiProcessorCount) AT(gcnArchName)
       AT(name) << endl;
  cout << hipErrorOutOfMemory << " " << hipErrorNoDevice << " " << hipErrorNotReady << endl;
  %s
}
"""


def spelled(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "*" if kind is ctypes.c_void_p else "*int1"
    if issubclass(kind, ctypes._Pointer):
        return "*" + spelled(kind._type_)
    return ("float" if kind is ctypes.c_float else "int") + str(ctypes.sizeof(kind))


@needs(
    (INCLUDE / "hip/hip_runtime_api.h").exists() and shutil.which("g++"),
    "needs g++ and HIP's headers (Debian: libamdhip64-dev)",
)
def test_signatures_numbers_and_layout_are_those_of_the_headers(tmp_path):
    source = PROBE % " ".join(f"SHOW({name})" for name in library.SIGNATURES)
    flags = "-std=c++17 -w -D__HIP_PLATFORM_AMD__ -D__HIP_DISABLE_CPP_FUNCTIONS__ -xc++ -"
    command = ["g++", f"-I{INCLUDE}", "-o", tmp_path / "probe", *flags.split()]
    subprocess.run(command, input=source.encode(), check=True)
    printed = subprocess.check_output(tmp_path / "probe", text=True)
    (describing, *types), layout, statuses, *calls = map(str.split, printed.splitlines())

    assert types == ["int4", "*", "int4"]
    assert list(map(int, layout)) == [*vars(library.LAYOUTS[describing]).values(), 0]
    assert list(map(int, statuses)) == [library.OUT_OF_MEMORY, library.NO_DEVICE, library.NOT_READY]
    for (name, ours), (_, result, *theirs) in zip(library.SIGNATURES.items(), calls, strict=True):
        assert result == ("*int1" if name == "hipGetErrorName" else "int4"), name
        assert list(map(spelled, ours)) == theirs, name


@needs(
    ctypes.util.find_library("amdhip64") or any(map(os.path.exists, library.NAMES)),
    "needs HIP's library (Debian: libamdhip64-5)",
)
def test_a_real_library_has_every_symbol_and_answers():
    hip = library.Hip(library.find_library())
    assert int(hip.version().partition(".")[0]) in range(5, 20)
    with pytest.raises(DeviceError, match=r"hipSetDevice failed with hipError\w*Device \(10[01]\)"):
        hip.call("hipSetDevice", hip.count_cards())
