"""The COM interfaces and calls that the WASAPI modules share. Importable only on Windows."""

# ruff: noqa: E402
import sys
from ctypes import POINTER, c_uint32, c_uint64, c_void_p
from typing import Any

# comtypes joins an apartment as it is imported. A single-threaded one would need a message loop.
vars(sys).setdefault("coinit_flags", 0)

import comtypes
from pycaw.api.audioclient import IAudioClient
from pycaw.api.audioclient.depend import WAVEFORMATEX
from pycaw.api.audiopolicy import IAudioSessionControl2, IAudioSessionManager2
from pycaw.api.mmdeviceapi.depend.structures import PROPERTYKEY
from pycaw.utils import AudioUtilities

__all__ = ["WAVEFORMATEX", "IAudioClient", "IAudioSessionControl2", "IAudioSessionManager2"]

COM_ERRORS = (comtypes.COMError, OSError)
FRIENDLY_NAME_KEY = PROPERTYKEY(comtypes.GUID("{a45c254e-df1c-4efd-8020-67d146a850e0}"), 14)


def _declare_method(name: str, *parameters: tuple[str, Any]) -> Any:
    """Each of `parameters` is a direction, "in" or "out", and a ctypes type."""
    specifications = (
        ([direction], POINTER(value_type) if direction == "out" else value_type)
        for direction, value_type in parameters
    )
    return comtypes.COMMETHOD([], comtypes.HRESULT, name, *specifications)


class IAudioCaptureClient(comtypes.IUnknown):  # type: ignore[misc]
    """From audioclient.h; pycaw does not declare it."""

    _iid_ = comtypes.GUID("{c8adbd64-e71e-48a0-a4de-185c395cd317}")
    _methods_ = (
        _declare_method(
            "GetBuffer",
            *(
                ("out", value_type)
                for value_type in (c_void_p, c_uint32, c_uint32, c_uint64, c_uint64)
            ),
        ),
        _declare_method("ReleaseBuffer", ("in", c_uint32)),
        _declare_method("GetNextPacketSize", ("out", c_uint32)),
    )


def create_enumerator() -> Any:
    """Return an IMMDeviceEnumerator, after initializing COM for the calling thread."""
    comtypes.CoInitializeEx(comtypes.COINIT_MULTITHREADED)
    return AudioUtilities.GetDeviceEnumerator()


def activate_interface(endpoint: Any, interface: Any) -> Any:
    """Return the COM `interface` of the IMMDevice `endpoint`."""
    return endpoint.Activate(interface._iid_, comtypes.CLSCTX_ALL, None).QueryInterface(interface)


def read_friendly_name(endpoint: Any) -> str | None:
    """Return the name that Windows shows for the IMMDevice `endpoint`, if it has one."""
    value = endpoint.OpenPropertyStore(0).GetValue(FRIENDLY_NAME_KEY)  # 0 is STGM_READ
    name: str | None = value.GetValue() if value.vt else None
    value.clear()
    return name
