"""libkjit through ctypes, declared from the text of its header."""

import ctypes
import re
from pathlib import Path

import kjit

ROOT = Path(__file__).parents[2]
BUILD = Path(kjit.__file__).parents[2]
HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/kjit/kjit.h").read_text(encoding="utf-8"), flags=re.DOTALL)
NUMBERS = {name: int(value) for name, value in re.findall(r"KJIT_(\w+) = (\d+)", HEADER)}
SCALARS = {
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
}
PARAMETERS = {
    name: [each.strip().rsplit(" ", 1) for each in listed.split(",")]
    for name, listed in re.findall(r"(?:kjit_status|void) kjit_(\w+)\((.*?)\);", HEADER, re.DOTALL)
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _struct(body):
    fields = []
    for kind, name, count in re.findall(
        r"^ +(.+?) (\w+)(?:\[(\d)\])?;", re.sub(r"\w+ \(\*(\w+)\).*;", r"void* \1;", body), re.MULTILINE
    ):
        scalar = SCALARS.get(kind, ctypes.c_void_p)
        fields.append((name, scalar * int(count) if count else scalar))
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


STRUCTS = {
    name: _struct(body)
    for name, body in re.findall(r"struct kjit_(\w+) \{(\s+size_t struct_size;.*?)\}", HEADER, re.DOTALL)
}


def struct(kind, /, **members):
    """Arrays and functions stand for their addresses, and are kept alive."""
    made = STRUCTS[kind](ctypes.sizeof(STRUCTS[kind]))
    made.held = members
    for name, value in members.items():
        by_address = dict(made._fields_)[name] is ctypes.c_void_p
        setattr(made, name, ctypes.cast(value, ctypes.c_void_p) if by_address else value)
    return made


def array(kind, *values):
    return (kind * len(values))(*values)


class Failure(Exception):
    pass


class Library:
    def __init__(self):
        self.native = ctypes.CDLL(str(BUILD / "libkjit.so"))
        self.native.kjit_last_error.restype = self.native.kjit_version.restype = ctypes.c_char_p
        self.handles = []

    def call(self, name, *arguments):
        function = getattr(self.native, f"kjit_{name}")
        function.argtypes = [SCALARS.get(kind, ctypes.c_void_p) for kind, _ in PARAMETERS[name]]
        by_reference = ctypes.Structure | ctypes.c_int32 | ctypes.c_int64 | ctypes.c_size_t
        status = function(
            *(ctypes.byref(each) if isinstance(each, by_reference) else each for each in arguments)
        )
        if status != 0 and not name.endswith("destroy"):
            label = next(label for label, number in NUMBERS.items() if number == status)
            raise Failure(f"{label}: {self.native.kjit_last_error().decode()}")

    def make(self, name, *arguments):
        handle = ctypes.c_void_p()
        self.call(name, *arguments, ctypes.byref(handle))
        self.handles.append((PARAMETERS[name][-1][1], handle))
        return handle

    def close(self):
        """The oldest first, which is the awkward order."""
        for kind, handle in self.handles:
            self.call(f"{kind}_destroy", handle)
