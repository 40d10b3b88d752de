"""The run folder: its layout, its lock and its metrics."""

import contextlib
import itertools
import json
import operator
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from upslope.core.errors import UpslopeError, brief
from upslope.envs.registry import names_code
from upslope.io import container
from upslope.io.config_file import read_config
from upslope.io.serialization import code_in
from upslope.logging.metrics import Row
from upslope.runners.ray.config import LOCAL

CONFIG, INIT, DATA = "config.yaml", "init.safetensors", "data.safetensors"
POLICY, BEST, CHECKPOINT = "policy.safetensors", "best.safetensors", "checkpoint.safetensors"
METRICS, _LOCK, _RESUMES = "metrics.jsonl", ".lock", ".resumes"


@dataclass(frozen=True)
class RunFolder:
    """`config.yaml`, and a folder `seed-N` for each seed."""

    path: Path

    @classmethod
    def at(cls, path: Any) -> "RunFolder":
        """The folder at a path, made absolute: environments may change the working directory."""
        if not isinstance(path, str | os.PathLike):
            raise UpslopeError(f"A run folder must be a path, not {brief(path)}.")
        return cls(Path(path).expanduser().absolute())

    def resume_hint(self) -> str:
        """What a user types to go on with the run, naming any code that must be passed again."""
        values = {}
        with contextlib.suppress(UpslopeError):
            values = read_config(self.path / CONFIG)
        command = f"upslope resume {shlex.quote(str(self.path))}"
        if isinstance(env := values.get("env"), str) and names_code(env):
            command += f" --env {shlex.quote(env)}"
        for name in ("ray_workers", "ray_address", "ray_mode") * bool(values.get("ray_workers")):
            if values.get(name) not in (None, LOCAL):
                command += f" --{name.replace('_', '-')} {shlex.quote(str(values[name]))}"
        again = [name for name, value in values.items() if any(code_in(value))]
        return f"{command} (or up.resume), passing {', '.join(again)} again" if again else command

    def file(self, seed: int, name: str) -> Path:
        return self.path / f"seed-{seed}" / name

    def require_free(self) -> None:
        """Raise if the folder already holds a run."""
        if _seed_folders(self.path) or (
            (self.path / CONFIG).exists() and (self.path / _LOCK).exists()
        ):
            raise UpslopeError(
                f"{self.path} already holds a run. Choose another folder, or continue it with: "
                f"{self.resume_hint()}"
            )
        for name in (x for x in (CONFIG, DATA) if (self.path / x).exists()):
            raise UpslopeError(
                f"{self.path} holds a {name} that a run would replace. Choose another folder."
            )

    def require_run(self) -> None:
        """Raise if the folder holds no run."""
        if not (self.path / CONFIG).is_file():
            parents = [x for x in self.path.parents[:2] if (x / CONFIG).is_file()]
            hint = f"Did you mean {parents[0]}?" if parents else "Give the `out` folder of a run."
            raise UpslopeError(f"{self.path} is not a run folder: it has no {CONFIG}. {hint}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and clear away the partial files of a killed one."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with container.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UpslopeError(
                    f"{self.path} is in use by a run that is still going. Stop that one first."
                ) from None
        try:
            for folder in (self.path, *_seed_folders(self.path)):
                for partial in folder.glob(f".{'?' * 12}{container.PARTIAL_SUFFIX}"):
                    partial.unlink()
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def kept_only_if(self, worth_keeping: Callable[[], bool]) -> Iterator[None]:
        """Remove a new run that fails before it learns, so the folder can be used again."""
        had_init = (self.path / INIT).exists()
        try:
            yield
        except UpslopeError:
            if not worth_keeping():
                for folder in _seed_folders(self.path):
                    shutil.rmtree(folder)
                for name in (CONFIG, DATA) if had_init else (CONFIG, DATA, INIT):
                    (self.path / name).unlink(missing_ok=True)
            raise

    def count_resume(self) -> int:
        """How often the run has been resumed, with this time. The file has a byte for each."""
        with container.writing(self.path), (self.path / _RESUMES).open("ab") as file:
            file.write(b".")
            return file.tell()

    def append_row(self, row: Row) -> None:
        """Add a line to a seed's metrics."""
        path = self.file(row["seed"], METRICS)
        with container.writing(path), path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(row) + "\n")

    def sync_rows(self, seed: int) -> None:
        """Put a seed's metrics on disk, ahead of the checkpoint that counts them."""
        path = self.file(seed, METRICS)
        with container.writing(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def seeds(self) -> list[int]:
        """The seeds that have a folder."""
        return [int(folder.name.removeprefix("seed-")) for folder in _seed_folders(self.path)]

    def read_rows(self, seed: int) -> list[Row]:
        """A seed's rows, as far as they have been written."""
        return [row for row, _ in _sized_rows(self.file(seed, METRICS))]

    def rewind_rows(self, seed: int, steps: int) -> list[Row]:
        """A seed's rows up to its checkpoint. Later ones are dropped, to be made again."""
        path = self.file(seed, METRICS)
        kept = list(itertools.takewhile(lambda pair: pair[0]["steps"] <= steps, _sized_rows(path)))
        if path.exists():
            with container.writing(path), path.open("r+b") as file:
                content = file.read(sum(size for _, size in kept))
                file.truncate()
                file.write(b"" if content.endswith(b"\n") or not kept else b"\n")
        return [row for row, _ in kept]


def _sized_rows(path: Path) -> Iterator[tuple[Row, int]]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            operator.index(row["steps"])
        except (ValueError, LookupError, TypeError, RecursionError):
            if number == len(lines):  # Cut short by a kill, or still being written.
                return
            raise UpslopeError(f"{path} is damaged at line {number}. Remove that line.") from None
        yield row, len(line)


def policy_files(path: Path, name: str = POLICY) -> list[Path]:
    """The policy file at `path`, or those of a seed's folder or of every seed of a run."""
    if not path.is_dir():
        return [path]
    found = [x / name for x in (path, *_seed_folders(path)) if (x / name).is_file()]
    if not found:
        advice = (
            "Only a run that evaluates, and meets any cost limits, has one."
            if name == BEST
            else "Give a policy file or a run folder."
        )
        raise UpslopeError(f"{path} holds no {name}. {advice}")
    return found


def _seed_folders(path: Path) -> list[Path]:
    numbered = [x for x in path.glob("seed-*") if re.fullmatch(r"seed-[0-9]+", x.name)]
    return sorted(numbered, key=lambda x: int(x.name.removeprefix("seed-")))


def config_beside(policy_file: Path, seed: int) -> Path | None:
    """The config of the run in whose folder a seed's policy file still is."""
    folder = policy_file.absolute().parent
    config = folder.parent / CONFIG
    return config if folder.name == f"seed-{seed}" and config.is_file() else None
