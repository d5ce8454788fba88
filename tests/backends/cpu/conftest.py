import numpy as np
import pytest

from anypca._backends import self_test
from anypca._backends.cpu import kernels

# VNNI's vectors and tiles, compiled for AVX2, so that its logic runs on a processor without VNNI.
EMULATED_VNNI = kernels.VNNI._replace(name="VNNI emulated", cpu="haswell", features="")
INSTRUCTION_SETS = {isa.name: isa for isa in (kernels.AVX2, kernels.VNNI, EMULATED_VNNI)}


@pytest.fixture
def _reset_self_tests(monkeypatch):
    monkeypatch.setattr(self_test, "fast_path_status", {})
    monkeypatch.setattr(self_test, "_tested_variants", set())
    monkeypatch.setattr(self_test, "_warned_reasons", {})


@pytest.fixture
def codegen():
    return pytest.importorskip("anypca._backends.cpu.codegen", exc_type=ImportError)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch, codegen, _reset_self_tests):
    """Each instruction set that this processor supports."""
    isa = INSTRUCTION_SETS[request.param]
    required_isa = kernels.AVX2 if isa is EMULATED_VNNI else isa
    if required_isa not in kernels.list_supported_instruction_sets():
        pytest.skip(f"this processor does not support {isa.name}")

    def add_pair_products(self, sums, left, right):
        return sums + (left >> 16) * (right >> 16) + (left << 16 >> 16) * (right << 16 >> 16)

    if isa is EMULATED_VNNI:
        monkeypatch.setattr(codegen.CodeGenerator, "add_pair_products", add_pair_products)
    monkeypatch.setattr(kernels, "require_instruction_set", lambda: isa)
    return isa


@pytest.fixture
def _force_compiled_kernels(monkeypatch, tune_backend, codegen, _reset_self_tests):
    """Fits of any size use the kernels of the fastest instruction set."""
    if not (supported := kernels.list_supported_instruction_sets()):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(kernels, "select_instruction_set", lambda: supported[0])
    tune_backend(np.empty(0), min_compiled_flops=0)
