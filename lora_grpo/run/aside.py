"""A folder under `set_aside/` for what a launch would otherwise overwrite. It is made when first needed."""

import tempfile
import time
from pathlib import Path

from lora_grpo.run import files


class Aside:
    def __init__(self, run: Path) -> None:
        self._run = run
        self.folder: Path | None = None

    def move(self, path: Path) -> Path:
        """One of the run's files or folders."""
        target = self.place_for(path)
        with files.writing(target):
            return path.rename(target)

    def place_for(self, path: Path) -> Path:
        parent = self._run / "set_aside"
        with files.writing(parent):
            if not self.folder:
                parent.mkdir(exist_ok=True)
                self.folder = parent / Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)).name
                self.folder.chmod(parent.stat().st_mode)
            target = self.folder / path.relative_to(self._run)
            target.parent.mkdir(exist_ok=True)
        return target
