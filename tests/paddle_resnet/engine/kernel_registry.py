"""Giving Paddle's static programs a CPU kernel that is written in NumPy, through its C API.

The operator, its shapes, its gradient's wiring and the executor all stay Paddle's own.
"""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import paddle

# The values of enums in Paddle's headers device_ext.h and c_kernel_registry.h.
DTYPE_CODES = {"int32": 8, "float16": 10, "float32": 11}
ANY_LAYOUT = 0
TENSOR = 1
OPTIONAL_TENSOR = 24
ATTRIBUTE_CODES = {bool: 2, float: 5, int: 7, str: 9}
ATTRIBUTE_READERS = {
    bool: ("PD_KernelContextBoolAttrAt", c_bool),
    float: ("PD_KernelContextFloatAttrAt", c_float),
    int: ("PD_KernelContextInt32AttrAt", c_int),
    str: ("PD_KernelContextStringAttrAt", c_char_p),
}
_STATUS = ctypes.byref(c_int())
_callbacks = []  # Paddle calls them for as long as the process lives


@cache
def _load_library():
    return ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libphi_core.so"))


def _call(name, result_type, *arguments):
    """Call a function of the C API. Python's integers are passed with 64 bits."""
    function = _load_library()[name]
    function.restype = result_type
    return function(*(c_size_t(value) if type(value) is int else value for value in arguments))


class Context:
    """One call of a kernel, with its tensors and attributes by name."""

    def __init__(self, handle, inputs, attributes, outputs):
        self._handle = handle
        self._inputs = inputs
        self._attributes = attributes
        self._outputs = outputs

    def read(self, name):
        tensor = _call("PD_KernelContextInputAt", c_void_p, self._handle, self._inputs.index(name))
        return _view(tensor, _call("PD_TensorGetDataPointer", c_void_p, tensor, _STATUS))

    def get_attribute(self, name):
        reader, result_type = ATTRIBUTE_READERS[self._attributes[name]]
        return _call(reader, result_type, self._handle, list(self._attributes).index(name))

    def allocate(self, name, shape=None):
        """Return an output's memory with whatever it holds, or None if nobody asks for it.

        With a `shape`, the output is one whose size and type Paddle leaves to the kernel.
        """
        index = self._outputs.index(name)
        tensor = _call("PD_KernelContextOutputAt", c_void_p, self._handle, index)
        if not tensor:
            return None
        if shape:
            dimensions = (c_int64 * len(shape))(*shape)
            _call("PD_TensorSetDims", None, tensor, len(shape), dimensions, _STATUS)
            _call("PD_TensorSetDataType", None, tensor, DTYPE_CODES["float32"], _STATUS)
        device = _call("PD_KernelContextGetDeviceContext", c_void_p, self._handle)
        dtype = _call("PD_TensorGetPDDataType", c_int, tensor, _STATUS)
        data = _call("PD_DeviceContextAllocateTensor", c_void_p, device, tensor, 0, dtype, _STATUS)
        return _view(tensor, data)

    def write(self, name, values):
        output = self.allocate(name)
        if output is not None:
            output[...] = values.reshape(output.shape)


def _view(tensor, data):
    rank = _call("PD_TensorGetNumDims", c_int64, tensor, _STATUS)
    shape = [_call("PD_TensorGetDim", c_int64, tensor, axis, _STATUS) for axis in range(rank)]
    code = _call("PD_TensorGetPDDataType", c_int, tensor, _STATUS)
    dtype = np.dtype(next(name for name in DTYPE_CODES if DTYPE_CODES[name] == code))
    memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(data)
    return np.frombuffer(memory, dtype).reshape(shape)


def _list_codes(codes):
    return len(codes), (c_int * len(codes))(*codes)


def register(name, dtype, kernel, inputs="", attributes=None, outputs=""):
    """Register `kernel(context)`. `inputs` and `outputs` are names; "?" marks an optional input."""
    attributes = attributes or {}
    input_names = inputs.replace("?", "").split()
    input_codes = [OPTIONAL_TENSOR if word.endswith("?") else TENSOR for word in inputs.split()]

    def run_kernel(handle):
        kernel(Context(handle, input_names, attributes, outputs.split()))

    keep_definition = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda *_: None)
    callback = ctypes.CFUNCTYPE(None, c_void_p)(run_kernel)
    _callbacks.extend([keep_definition, callback])
    _call(
        "PD_RegisterPhiKernel",
        None,
        name.encode(),
        b"CPU",
        DTYPE_CODES[dtype],
        ANY_LAYOUT,
        *_list_codes(input_codes),
        *_list_codes([ATTRIBUTE_CODES[kind] for kind in attributes.values()]),
        *_list_codes([TENSOR] * len(outputs.split())),
        keep_definition,
        callback,
        None,
    )
