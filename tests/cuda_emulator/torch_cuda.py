"""`torch.cuda` for a CPU build of torch."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

from tests.cuda_emulator import build, emulator, streams, torch_operators, trace

DEVICE_PROPERTIES = SimpleNamespace(name="emulated GPU", major=9, minor=0, total_memory=8 << 30)
CONSTANT_RESULTS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "device_count": 2,
    "get_device_properties": DEVICE_PROPERTIES,
    "get_device_name": DEVICE_PROPERTIES.name,
    "get_allocator_backend": "native",
    "mem_get_info": (DEVICE_PROPERTIES.total_memory, DEVICE_PROPERTIES.total_memory),
    "memory_stats_as_nested_dict": {
        name: {"all": {"current": 0}} for name in ("reserved_bytes", "allocated_bytes")
    },
    "get_rng_state": torch.get_rng_state(),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
    **dict.fromkeys(("init", "_lazy_init", "empty_cache", "reset_peak_memory_stats")),
    **dict.fromkeys(("manual_seed_all", "set_rng_state")),
}
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install():
    root = Path(torch.__file__).parent
    source = (
        f"// torch {torch.__version__}\n{(build.SOURCE_DIRECTORY / 'torch_cuda.cpp').read_text()}"
    )
    hooks = build.compile_library(
        source, f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"
    )
    hooks.install()
    torch_operators.register_kernels(_library)

    vars(torch.cuda).update(
        {name: lambda *_, result=result, **__: result for name, result in CONSTANT_RESULTS.items()},
        current_device=lambda: hooks.get_current_device(),
        _exchange_device=lambda index: hooks.exchange_device(index),
        _maybe_exchange_device=lambda index: hooks.exchange_device(index),
        set_device=lambda to: hooks.exchange_device(torch.cuda._get_device_index(to)),
        get_device_capability=lambda *_: divmod(
            emulator.get_variable("compute_capability").value, 10
        ),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=lambda stream: stream,
        current_stream=streams.get_current_stream,
        synchronize=streams.synchronize_device,
        set_sync_debug_mode=_set_sync_debug_mode,
        CUDAGraph=_Graph,
        graph=_capture_graph,
        is_current_stream_capturing=lambda: bool(torch_operators.capturing_graphs),
    )
    torch.UntypedStorage.__new__ = _create_storage
    emulator.launch_hooks["torch"] = _launch_kernel


def _set_sync_debug_mode(mode):
    trace.wait_prohibitions[:] = ["in this debug mode"] * (mode == "error")


class _Graph(list):
    def replay(self):
        for step, results in self:
            for old, new in zip(tree_leaves(results), tree_leaves(step()), strict=True):
                if old is not None:  # a kernel of the project returns nothing
                    old.copy_(new)


@contextmanager
def _capture_graph(graph):
    torch_operators.capturing_graphs.append(graph)
    trace.wait_prohibitions.append("while a graph is being captured")
    try:
        yield
    finally:
        torch_operators.capturing_graphs.pop()
        trace.wait_prohibitions.pop()


def _create_storage(cls, *size, **options):
    """`deepcopy` and `torch.load` allocate this way, with no operator."""
    device = torch.device(options.get("device") or "cpu")
    if device.type != "cuda":
        return torch._C.StorageBase.__new__(cls, *size, **options)
    return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()


def _launch_kernel(name, launch, arguments):
    torch_operators.run_operator(name, lambda *_: launch(), (), *arguments)
