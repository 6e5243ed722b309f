"""A name for a set of arguments that is the same in every Python process."""

from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher


class _Hasher(NumpyHasher):
    """joblib's hash, extended to lambdas and local classes. Cloudpickle takes those but stamps them with random ids."""

    def save(self, obj: Any) -> None:
        if isinstance(obj, type | ModuleType):
            obj = getattr(obj, "__qualname__", obj.__name__)
        elif isinstance(obj, CodeType):
            obj = (obj.co_code, obj.co_consts, obj.co_names)
        elif isinstance(obj, FunctionType):
            used = [obj.__globals__.get(name) for name in obj.__code__.co_names]
            used += [cell.cell_contents for cell in obj.__closure__ or ()]
            # Other functions count by name, which keeps the hash from wandering through whole libraries.
            obj = (obj.__code__, obj.__defaults__, [getattr(value, "__qualname__", value) for value in used])
        super().save(obj)


def fingerprint(value: object) -> str:
    return _Hasher().hash(value)
