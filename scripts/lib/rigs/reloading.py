"""A sidecar whose settings are in a file."""

import json
import signal
from pathlib import Path

from rigs.harness import Sidecar, eventually


class Configured:
    def __init__(self, sidecar: Sidecar, path: Path, **settings: object) -> None:
        self.sidecar = sidecar
        self.path = path
        self._settings: dict[str, object] = {}
        # A flag would take precedence.
        for name in settings:
            sidecar.settings.pop(name, None)
        self.write(**settings)

    def start(self) -> "Configured":
        starts = self._count_starts()
        self.sidecar.start(config=self.path)
        # It listens before it says so, and `reload` must not take that line for its own.
        eventually(lambda: self._count_starts() > starts, 60)
        return self

    def write(self, **changes: object) -> None:
        self._settings |= changes
        draft = self.path.with_suffix(".draft")
        draft.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in self._settings.items()))
        draft.rename(self.path)

    def reload(self, **changes: object) -> None:
        """Returns once the changes are in force."""
        starts = self._count_starts()
        self.write(**changes)
        self.sidecar.send(signal.SIGHUP)
        eventually(lambda: self._count_starts() > starts, 60)

    def _count_starts(self) -> int:
        return self.sidecar.log().count(" serving ")
