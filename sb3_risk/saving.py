"""Saving and loading that cannot lose a file or swap the objective.

A file is SB3's zip archive plus `sb3_risk.json`, which holds the format version, the algorithm and the objective.
"""

import base64
import dataclasses
import io
import json
import os
import uuid
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import cloudpickle
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path

from sb3_risk import measures
from sb3_risk.limits import Limit

FORMAT_VERSION = 1
MANIFEST = "sb3_risk.json"
OBJECTIVE = ("risk", "limits")

_BUILT_IN = {name: getattr(measures, name) for name in measures.__all__} | {"Limit": Limit}

File = str | Path | io.BufferedIOBase


class SafeSaving(BaseAlgorithm):
    """`save` and `load` for every algorithm here.

    SB3's `load` builds a default model, overwrites its attributes, and then calls `_setup_model`. So subclasses
    create running estimates in `__init__`, as JSON values, and validate their settings in `_setup_model`.
    """

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model. A crash on the way leaves any earlier file whole."""
        content = io.BytesIO()
        super().save(content, [*(exclude or []), *OBJECTIVE, "lr_schedule"], include)
        objective = {name: _encode(value) for name, value in vars(self).items() if name in OBJECTIVE}
        with zipfile.ZipFile(content, "a") as archive:
            manifest = {"format": FORMAT_VERSION, "algorithm": self._algorithm_name(), "objective": objective}
            archive.writestr(MANIFEST, json.dumps(manifest, indent=2))
        if isinstance(path, str | Path):
            write_atomically(Path(path) if Path(path).suffix else Path(f"{path}.zip"), content.getvalue())
        else:
            path.write(content.getvalue())

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model. Keyword arguments override the constructor's. Like SB3's, this unpickles: trust the file."""
        try:
            trial: dict[str, Any] = {"policy": "MlpPolicy", "env": None, "_init_setup_model": False} | kwargs
            cls(**trial)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}.load got an override that is not a setting: {error}") from None
        source = open_path(path, "r", suffix="zip")
        content = io.BytesIO(source.read())
        if source is not path:
            source.close()

        for name, value in cls._read_manifest(content, path)["objective"].items():
            if name not in kwargs:
                kwargs[name] = custom_objects[name] if name in (custom_objects or {}) else _decode(name, value)  # type: ignore[index]
        with warnings.catch_warnings():
            # SB3 would carry on with the default in place of the saved setting.
            warnings.filterwarnings("error", "Could not deserialize object")
            try:
                return super().load(content, env, device, custom_objects, print_system_info, force_reset, **kwargs)
            except UserWarning as warning:
                raise ValueError(f"Cannot load {path}. {warning}") from None

    @classmethod
    def _algorithm_name(cls) -> str:
        """A user's subclass reads and writes the files of the algorithm that it extends."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_risk."))

    @classmethod
    def _read_manifest(cls, content: io.BytesIO, path: File) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(content) as archive:
                # A cut file can still open as a zip, since the weights inside it are zips too.
                if "data" not in archive.namelist():
                    raise zipfile.BadZipFile("it has no model data")
                if MANIFEST not in archive.namelist():
                    raise ValueError(
                        f"{path} was not saved by {cls._algorithm_name()} or any sb3_risk algorithm. "
                        "To start from a PPO or A2C model, load it with its own class and call RiskPPO.from_model."
                    )
                manifest = json.loads(archive.read(MANIFEST))
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path} is truncated, corrupt or not a saved model: {error}") from None
        if manifest["format"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {manifest['format']}, which needs a newer sb3_risk")
        if manifest["algorithm"] != cls._algorithm_name():
            raise ValueError(f"{path} holds a {manifest['algorithm']} model, which {cls.__name__} cannot load")
        return manifest


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file in one step, once the new content is on disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if _BUILT_IN.get(type(value).__name__) is type(value):
        fields = {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, "fields": fields}
    return {"repr": repr(value), "pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}


def _decode(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(name, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return _BUILT_IN[value["type"]](**{key: _decode(name, field) for key, field in value["fields"].items()})
    try:
        return cloudpickle.loads(base64.b64decode(value["pickle"]))
    except Exception as error:
        raise ValueError(
            f"Cannot restore the custom measure {value['repr']} ({error!r}). "
            f"Make its class importable, or pass it again: load(path, {name}=...)."
        ) from error
