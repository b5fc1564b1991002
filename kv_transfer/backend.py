"""NIXL's back end: UCX, which its wheel holds, or libfabric, which EFA needs and the machine must have."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

import nixl

from ekiden.core.errors import StartupError
from ekiden.core.network import LIBFABRIC_INTERFACE_VARIABLES, nixl_backend

# Where the wheel keeps its plugins and its copies of other libraries. A build from source has no such folder.
_PACKAGE = Path(nixl._bindings.__file__).parent
WHEEL_LIBRARIES = _PACKAGE.with_name(f"{_PACKAGE.name}.libs")


def title() -> str:
    return "UCX" if nixl_backend() == "ucx" else "libfabric"


def variable_prefix() -> str:
    return "UCX_" if nixl_backend() == "ucx" else "FI_"


def with_backend(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Return what two workers must share to pair. The back end changes no bit, so it is in no other fingerprint."""
    return {**fingerprint, "NIXL backend": nixl_backend()}


def prepare() -> None:
    """Call it before the back end starts. It refuses one that cannot load, of which NIXL would only say "not found"."""
    for name in ["UCX_NET_DEVICES"] if nixl_backend() == "ucx" else LIBFABRIC_INTERFACE_VARIABLES:
        os.environ.setdefault(name, "lo")  # Unless `confine_nixl` has opened an interface.
    if nixl_backend() == "libfabric" and (plugin := WHEEL_LIBRARIES / "nixl/libplugin_LIBFABRIC.so").exists():
        try:
            ctypes.CDLL(str(plugin))
        except OSError as error:
            raise StartupError(
                f"--nixl-backend is libfabric, whose plugin cannot load: {error}. It needs libfabric 1.21 or newer, "
                "as from the EFA installer, hwloc 2 and NVIDIA's driver"
            ) from None
