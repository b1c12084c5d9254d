"""The file system as a previewed script believes it to be. Only files under a scratch folder ever change."""

import errno
import os
import shutil
from pathlib import Path


class Overlay:
    """The user's files, below what the script has written, removed and renamed. All paths are absolute."""

    def __init__(self, root: Path) -> None:
        #: What the script writes to a path lies under the same path here, as its *twin*.
        self.root = root
        #: For a path and all below it, where the contents really lie, or None if the script has removed them.
        self._moved: dict[Path, Path | None] = {}
        self._written: dict[Path, None] = {}

    def twin(self, path: Path) -> Path:
        return self.root / path.relative_to(path.anchor)

    def _below(self, path: Path) -> Path | None:
        """What the path would show if it had no twin."""
        start = next((each for each in (path, *path.parents) if each in self._moved), None) if self._moved else None
        found = path if start is None else (base := self._moved[start]) and base / path.relative_to(start)
        return found if found and os.path.lexists(found) else None

    def for_reading(self, path: Path) -> Path:
        """Of a folder that is in both layers, the user's own."""
        twin, below = self.twin(path), self._below(path)
        return below if below and (below.is_dir() or not twin.exists()) else twin

    def layers_of(self, folder: Path) -> list[Path]:
        """The folders whose entries make up this one, the upper first."""
        return [each for each in (self.twin(folder), self._below(folder)) if each and each.is_dir()]

    def names_in(self, folder: Path) -> list[str]:
        names = [name for layer in self.layers_of(folder) or [self.for_reading(folder)] for name in os.listdir(layer)]
        names += [path.name for path in self._moved if path.parent == folder]
        return [name for name in dict.fromkeys(names) if os.path.lexists(self.for_reading(folder / name))]

    def for_creating(self, path: Path) -> Path:
        """The twin, whose folder exists if that of `path` does."""
        twin = self.twin(path)
        if self.for_reading(path.parent).is_dir():
            twin.parent.mkdir(parents=True, exist_ok=True)
        return twin

    def for_writing(self, path: Path, is_emptied: bool = True) -> Path:
        source, twin = self.for_reading(path), self.for_creating(path)
        if source.is_dir():
            return source  # For the error of whoever opens it.
        if not is_emptied and source != twin and source.is_file():
            shutil.copyfile(source, twin)
        self._written[path] = None
        return twin

    def for_a_new_folder(self, path: Path) -> Path:
        if os.path.lexists(self.for_reading(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        return self.for_creating(path)

    def for_attributes(self, path: Path) -> Path | None:
        """None for a file of the user's, whose mode and times stay as they are."""
        return twin if (twin := self.twin(path)).exists() or not self._below(path) else None

    def remove(self, path: Path) -> None:
        os.lstat(self.for_reading(path))  # For its error.
        if (twin := self.twin(path)).is_dir():
            shutil.rmtree(twin)
        else:
            twin.unlink(missing_ok=True)
        self._point(path, None)

    def rename(self, source: Path, target: Path) -> None:
        os.lstat(self.for_reading(source))
        if source == target:
            return
        if os.path.lexists(self.for_reading(target)):
            self.remove(target)
        os.scandir(self.for_creating(target).parent).close()  # For its error, if there is no such folder.
        below = self._below(source)
        inner = {
            target / path.relative_to(source): base for path, base in self._moved.items() if source in path.parents
        }
        if self.twin(source).exists():
            os.rename(self.twin(source), self.for_writing(target))
        self._point(source, None)
        self._point(target, below)
        self._moved |= inner

    def link(self, source: Path, link: Path) -> None:
        """No real link is made, since a write would follow it to the user's file."""
        self.for_a_new_folder(link)
        self._point(link, self.for_reading(source))

    def _point(self, path: Path, base: Path | None) -> None:
        self._moved = {each: old for each, old in self._moved.items() if path not in each.parents} | {path: base}

    def files(self) -> list[Path]:
        """Where the script's files would be, had it really written them."""
        return [path for path in self._written if self.twin(path).exists()]
