"""Every place where we change another library's internals, each because it offers no public means.

`tests/repo/test_patches.py` fails when a library no longer fits, and for Ray `tests/full/ray/test_pair.py` does.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast


def numba_callback(function: Callable[..., None], parameters: tuple[Any, ...], cache: object) -> Any:
    """`numba.cfunc` compiles at once, before it can be given a cache."""
    from numba import types
    from numba.core.ccallback import CFunc

    callback: Any = cast(Any, CFunc)(function, (parameters, types.void), locals={}, options={"error_model": "numpy"})
    set_numba_cache(callback, cache)
    callback.compile()
    return callback


def set_numba_cache(dispatcher: Any, cache: object) -> None:
    """This is what `cache=True` sets. Numba lets a program choose the folder, but not how files are checked."""
    dispatcher._cache = cache


@contextlib.contextmanager
def get_kernel_replaced(replacement: Callable[..., object]) -> Iterator[None]:
    """USE_HUB_KERNELS does not stop bitsandbytes, nor transformers' attention and its models' constructors."""
    from transformers.integrations import hub_kernels

    with contextlib.ExitStack() as restore:
        for module in filter(None, [hub_kernels, sys.modules.get("kernels")]):
            restore.callback(vars(module).update, get_kernel=module.get_kernel)
            vars(module).update(get_kernel=replacement)
        yield


def stop_bitsandbytes_repacking(model: Any) -> None:
    """On a CPU with AVX512-BF16 a 4-bit layer repacks its weights when it is first called.

    `state_dict()`, which PEFT calls to load an adapter, undoes that but leaves the scales transposed.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def replace_uvicorns_server(server_class: type) -> None:
    """A worker of `bentoml serve` makes its `uvicorn.Server` after it has imported the service, and takes no other."""
    import uvicorn

    vars(uvicorn).update(Server=server_class)


def drop_bentomls_timeout(app: Any, own_timeout: float) -> None:
    """BentoML refuses a timeout of 0, and holds memory for each request, even a refused one, until its time is up."""
    app.user_middleware = [each for each in app.user_middleware if each.kwargs.get("timeout", 0) <= own_timeout]


def bind_ray_replica_to(host: str) -> None:
    """Serve opens a gRPC port in each replica on every interface, even where the rest of Ray keeps to loopback."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
