"""OpenCL C and HIP kernels built by clang: AMD machine code that weftgrad had no part in making."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runtimes import needs

CLANG = "clang-19"
KERNELS = Path(__file__).parents[2] / "backends/amd/kernels"
SOURCES = sorted([*KERNELS.glob("*.cl"), *KERNELS.glob("*.hip")])
ARCHITECTURES = ("gfx1100", "gfx1201", "gfx942")
LEVELS = (0, 1, 2, 3)

EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
FLAGS = {
    "atomics.hip": ["-munsafe-fp-atomics"],  # Otherwise float atomics become retry loops.
    "floats.cl": [EXACT_DIVISION],
    "flushed.cl": ["-cl-denorms-are-zero"],
    "lanes_wave64.cl": ["-mwavefrontsize64"],
}

needs_clang = needs(
    all(map(shutil.which, (CLANG, "ld.lld-19", "llvm-mc-19"))), "needs clang-19, lld-19 and llvm-19"
)


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or tempfile.gettempdir()) / "weftgrad-amd-corpus"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compiled(source: Path, flags: Sequence[str], suffix: str) -> Path:
    """What clang makes of `source`, which may include any file of the corpus."""
    texts = [path.read_text() for path in (source, *SOURCES, KERNELS / "gpu.h")]
    key = hashlib.sha256(repr((flags, texts)).encode()).hexdigest()[:16]
    target = cache_folder() / f"{source.stem}-{key}{suffix}"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")  # Another worker may be building it too.
        command = [CLANG, *flags, f"-I{KERNELS}", str(source), "-o", str(partial)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
        partial.replace(target)
    return target


def built(source: Path, architecture: str, level: int, flags: Sequence[str] = ()) -> Path:
    """A relocatable object for OpenCL C, or a linked one for HIP."""
    common = ["-nogpulib", f"-O{level}", *FLAGS.get(source.name, ()), *flags]
    if source.suffix == ".hip":
        hip = ["-x", "hip", f"--offload-arch={architecture}", "--cuda-device-only", "-nogpuinc"]
        return compiled(source, [*hip, "--no-gpu-bundle-output", *common], ".hsaco")
    opencl = ["-x", "cl", "-cl-std=CL2.0", "-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}"]
    return compiled(source, [*opencl, "-c", *common], ".o")
