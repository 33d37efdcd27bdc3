"""The folder of one run: which of its files the run wrote, and who may write there now."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jflaxit.errors import LogdirError

_BOOKKEEPING = ".jflaxit"

# A manifest line is "OWNER|relative/path|". The last bar tells a whole line from one torn by a kill.
_ENTRY = re.compile(rb"^([^|\n]+)\|([^|\n]+)\|$", re.MULTILINE)
_REMOVED = "-"
_PARENT = "/"
# Other lines mark when the run has first saved, and each stretch in which it was not training.
SAVED, ENDED, BEGUN = b"\n#saved", b"\n#ended", b"\n#begun"
_BETWEEN_RUNS = re.compile(ENDED + b".*?(" + BEGUN + rb"|\Z)", re.DOTALL)

# What some file system forbids, hides or strips; "%" itself, so that two texts never give one name.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|%]|\A\.|[. ]\Z|\A(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).',
    re.IGNORECASE,
)
_MAX_NAME_BYTES = 200


def file_name(text: str) -> str:
    """One path component for `text`. Ordinary names pass unchanged and different texts stay different."""
    name = _UNSAFE.sub(lambda match: _percent_encode(match[0]), text) or "%"
    encoded = name.encode()
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    head, tail = (part.decode(errors="ignore") for part in (encoded[:100], encoded[-20:]))
    return f"{head}%~{hashlib.sha256(encoded).hexdigest()[:16]}~{tail}"


def _percent_encode(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _replay(lines: bytes, earlier: dict[str, str]) -> dict[str, str]:
    """The owner of each path after these manifest lines."""
    entries = dict(earlier)
    for raw_owner, raw_name in _ENTRY.findall(lines):
        owner, name = raw_owner.decode(errors="replace"), raw_name.decode(errors="replace")
        if owner == _REMOVED:
            entries.pop(name, None)
        else:
            entries[name] = owner
    return entries


def is_logdir(folder: str | os.PathLike) -> bool:
    return os.path.isdir(os.path.join(folder, _BOOKKEEPING))


class RunFolder:
    """A logdir, with a record on disk of everything that a run put there.

    The record is an append-only manifest. An entry is written before its file, so a killed run leaves
    no file unrecorded. It is read again at every use, so any number of these can share one folder.

    Args:
        logdir: The folder. It is created by the first `claim` or `lock`.
        owner: The label on this object's claims, by which `claimed` and `rewind` find them again.
    """

    def __init__(self, logdir: str | os.PathLike[str], owner: str = "run") -> None:
        self.root = Path(logdir).expanduser().absolute()
        self._owner = owner
        self._bookkeeping = self.root / _BOOKKEEPING
        self._manifest = self._bookkeeping / "manifest"
        self._parsed: tuple[bytes, dict[str, str]] = b"", {}

    def path(self, *parts: str) -> Path:
        """Where `claim(*parts)` points, without touching the disk."""
        return self.root.joinpath(*map(file_name, parts))

    def claim(self, *parts: str) -> Path:
        """Record a file or directory as the run's, make its parents, and return its path.

        A claimed directory is the run's with all that it holds.

        Raises:
            LogdirError: Something that no run wrote is in the way.
        """
        path = self.path(*parts)
        self._make_root()
        entries = self._entries()
        steps = [*reversed(path.parents[: len(parts) - 1]), path]
        recorded = False
        for step in steps:
            recorded = recorded or entries.get(self._name(step), _PARENT) != _PARENT
            if step.is_symlink():
                raise self._in_the_way(step, "is a link, which a run does not write through")
            if step is not path and step.exists() and not step.is_dir():
                raise self._in_the_way(step, "is a file, where this run needs a folder")
        if not recorded and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise self._in_the_way(path, "was not written by a jflaxit run, and this run would replace it")
        # An entry whose file was deleted by hand is made anew, so that `rewind` knows the new file's age.
        if not recorded or not path.exists():
            parents = [(_PARENT, step) for step in steps[:-1] if not step.exists()]
            self._record([*parents, (self._owner, path)])
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def replacing(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """Write a claimed file whole or not at all. A kill leaves no stray file beside it."""
        return replacing(path, self._bookkeeping)

    def write(self, content: bytes, *parts: str) -> Path:
        """Claim a file and give it `content`, whole or not at all."""
        path = self.claim(*parts)
        with self.replacing(path) as file:
            file.write(content)
        return path

    @property
    def holds_run(self) -> bool:
        """Whether anything that a run wrote is still here."""
        return any(os.path.lexists(self.root / name) for name, by in self._entries().items() if by != _PARENT)

    def claimed(self, prefix: str = "") -> Iterator[Path]:
        """What this owner claimed and wrote, newest first; `prefix` begins the path within the folder."""
        names = [
            name for name, by in self._entries().items() if by == self._owner and name.startswith(prefix)
        ]
        for name in reversed(names):
            if self._is_inside(path := self.root / name) and path.exists() and not path.is_symlink():
                yield path

    def position(self) -> int:
        """A mark in the manifest, for `rewind`."""
        return self._manifest.stat().st_size if self._manifest.exists() else 0

    def mark(self, event: bytes) -> None:
        append(self._manifest, event)

    def has_mark(self, event: bytes) -> bool:
        return event in self._read()

    def rewind(self, position: int) -> None:
        """Remove what this owner first wrote after `position`, but for what was added to a finished run."""
        later = _replay(_BETWEEN_RUNS.sub(b"", self._read()[position:]), {})
        self._remove([name for name, by in later.items() if by == self._owner])

    def clear(self) -> None:
        """Remove all that a run wrote, and nothing else."""
        self._remove([name for name, by in self._entries().items() if by != _PARENT])
        for leftover in self._bookkeeping.glob("*.partial"):
            leftover.unlink()
        self._manifest.unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder for one live run. The system releases it if the process dies.

        Raises:
            LogdirError: Another run holds it.
        """
        import filelock

        self._make_root()
        lock = filelock.FileLock(self._bookkeeping / "lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise LogdirError(
                f"Another run is using {self.root} right now. Stop that run, or choose another logdir. "
                'If the script starts processes, put its work under `if __name__ == "__main__":`.'
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _make_root(self) -> None:
        try:
            self._bookkeeping.mkdir(parents=True, exist_ok=True)
        except FileExistsError, NotADirectoryError:
            raise self._in_the_way(self.root, "is not a folder") from None

    @staticmethod
    def _in_the_way(path: Path, reason: str) -> LogdirError:
        return LogdirError(f"{path} {reason}. Move it away, or choose another logdir.")

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _is_inside(self, path: Path) -> bool:
        """Whether `path` lies in the folder, reached through no link and no ".."."""
        if not path.is_relative_to(self.root) or path == self.root or path.name == "..":
            return False
        return path.parent.resolve() == self.root.resolve() / path.parent.relative_to(self.root)

    def _read(self) -> bytes:
        return self._manifest.read_bytes() if self._manifest.exists() else b""

    def written(self) -> set[str]:
        """The paths inside it that runs have made."""
        return set(self._entries())

    def _entries(self) -> dict[str, str]:
        """The owner of each recorded path. Only what the manifest gained since the last look is parsed."""
        manifest, (parsed, entries) = self._read(), self._parsed
        if not manifest.startswith(parsed):
            parsed, entries = b"", {}
        if manifest != parsed:
            entries = _replay(manifest[parsed.rfind(b"\n") + 1 :], entries)
        self._parsed = manifest, entries
        return entries

    def _record(self, entries: list[tuple[str, Path]]) -> None:
        if entries:
            # The line break comes first, so that an entry never continues a torn one.
            append(self._manifest, "".join(f"\n{by}|{self._name(path)}|" for by, path in entries).encode())

    def _remove(self, names: list[str]) -> None:
        paths = [self.root / name for name in names if self._is_inside(self.root / name)]
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif os.path.lexists(path):
                path.unlink()
        parents = [self.root / name for name, by in self._entries().items() if by == _PARENT]
        for parent in sorted(filter(self._is_inside, parents), reverse=True):
            with suppress(OSError):  # One that still holds something stays.
                parent.rmdir()
                paths.append(parent)
        self._record([(_REMOVED, path) for path in paths])


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file whole or not at all: readers never see a part of it, and a failure keeps the old one."""
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with _naming(path), open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """Add `data` to a file before returning. A write that fails leaves no part of it behind."""
    with _naming(path), open(path, "ab", buffering=0) as file:
        end, remaining = file.tell(), memoryview(data)
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError:
            with suppress(OSError):
                file.truncate(end)
            raise


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Say which file a failed write was meant for: "No space left on device" alone does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise
