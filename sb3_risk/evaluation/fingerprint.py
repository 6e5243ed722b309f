"""A name for a set of arguments that is the same in every Python process."""

import site
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher

_LIBRARY_FOLDERS = (sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())


class _Hasher(NumpyHasher):
    """joblib's hash, extended to the user's own functions and classes. Cloudpickle gives those random ids."""

    def __init__(self) -> None:
        super().__init__()
        self._followed: set[int] = set()

    def save(self, obj: Any) -> None:
        if isinstance(obj, CodeType):
            obj = (obj.co_code, obj.co_consts, obj.co_names)
        elif isinstance(obj, ModuleType):
            obj = obj.__name__
        elif isinstance(obj, type | FunctionType):
            follow = _is_users(obj) and id(obj) not in self._followed
            self._followed.add(id(obj))
            obj = (obj.__qualname__, _contents(obj) if follow else None)
        super().save(obj)


def _is_users(definition: type | FunctionType) -> bool:
    module = definition.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or module.startswith("sb3_risk"):
        return module == "__main__"
    return file is not None and not file.startswith(_LIBRARY_FOLDERS)


def _contents(definition: type | FunctionType) -> list:
    """A class's methods and constants, or a function's code and all that it refers to."""
    if isinstance(definition, type):
        members = [value for name, value in vars(definition).items() if name not in ("__doc__", "__firstlineno__")]
        kept = [value for value in members if isinstance(value, FunctionType | int | float | str)]
        return [definition.__bases__, *(getattr(value, "__code__", value) for value in kept)]
    used = [definition.__globals__.get(name) for name in _names(definition.__code__)]
    cells = [cell.cell_contents for cell in definition.__closure__ or ()]
    return [definition.__code__, definition.__defaults__, definition.__kwdefaults__, *used, *cells]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def fingerprint(value: object) -> str:
    return _Hasher().hash(value)
