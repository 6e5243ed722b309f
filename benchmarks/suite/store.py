"""Results on disk, filed under all that they depend on, so that a stale one is never found."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import sb3_risk
import sb3_risk_envs
from benchmarks import problems, scoring, suite
from benchmarks.suite.case import Case, Figure, Result

DEPENDENCIES = ("torch", "numpy", "gymnasium", "stable-baselines3", "sb3-contrib")


class Store:
    """A file for each run, in a folder for each state of the source and choice of settings."""

    def __init__(self, directory: Path, settings: dict):
        self.settings = settings
        self.folder = Path(directory) / _fingerprint(settings)

    def load(self, case: Case, seed: int) -> Result | None:
        path = self._path(case, seed)
        if not path.exists():
            return None
        fields = json.loads(path.read_text())
        return Result(**fields | {"figures": [Figure(**figure) for figure in fields["figures"]]})

    def save(self, case: Case, seed: int, result: Result) -> None:
        path = self._path(case, seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interruption must not leave half a file under the real name.
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(result), default=float))
        draft.replace(path)

    def _path(self, case, seed):
        return self.folder / case.group / f"{quote(case.name, safe=' (),')} {seed}.json"


def source_files() -> list[Path]:
    folders = [Path(package.__file__).parent for package in (sb3_risk, sb3_risk_envs, problems, suite)]
    return [Path(scoring.__file__), *(path for folder in folders for path in sorted(folder.rglob("*.py")))]


def _fingerprint(settings):
    sources = [path.read_bytes() for path in source_files()]
    everything = (sorted(settings.items()), [version(name) for name in DEPENDENCIES], sources)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:16]
