"""Compiles the emulator's C++, with a disk cache."""

import ctypes
import functools
import hashlib
import subprocess
import uuid
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = SOURCE_DIRECTORY.parents[1] / "build/cuda_emulator"


@functools.cache
def compile_library(source, *flags):
    path = CACHE_DIRECTORY / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # Several processes or threads may build it concurrently.
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
        command = [
            "c++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            "-xc++",
            "-",
            f"-o{temporary_path}",
            *flags,
        ]
        subprocess.run(command, input=source, text=True, check=True)
        temporary_path.replace(path)
    return ctypes.CDLL(str(path))
