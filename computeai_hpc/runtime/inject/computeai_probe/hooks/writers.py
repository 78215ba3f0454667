"""h5py and Parquet, which open their files in compiled code, unseen by Python."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ..hooking import HookedLibrary

if TYPE_CHECKING:
    from ..hooking import HookedCall, Steps

LIBRARY = HookedLibrary("h5py and Parquet")


def hook_hdf5(module: Any) -> None:
    LIBRARY.wrap(module.File, "__init__", _open_hdf5)


def _open_hdf5(call: HookedCall) -> Steps:
    mode = call.argument(2, "mode")
    if mode not in (None, "r"):
        sys.audit("computeai.write", call.argument(1, "name"), mode != "w")
    yield


def hook_parquet(module: Any) -> None:
    LIBRARY.wrap(module.ParquetWriter, "__init__", _open_parquet)


def _open_parquet(call: HookedCall) -> Steps:
    sys.audit("computeai.write", call.argument(1, "where"), False)
    yield
