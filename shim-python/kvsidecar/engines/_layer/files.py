"""The fingerprint of a model's files, which engines have in common however they hold its weights.

The kubelet changes the ctime of a volume's files whenever a pod with an `fsGroup` mounts it. Their hashes are
then guesses, and an engine that was loading cannot be sure what it has read. But an engine with the same
exact identity has the same weights in memory. So if one has named a fingerprint, that is true of both.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.engines._layer import checkpoint, digests
from kvsidecar.engines._layer.checkpoint import Checkpoint, Load
from kvsidecar.engines._layer.settings import Settings


class Fingerprints(NamedTuple):
    content: str
    """Of what the loader chose. It is the same for every copy of those files."""
    checkpoint: Checkpoint


class LoadedFiles:
    """Calling it gives the files that an engine has in memory, or None for as long as that is not sure.

    The first call may take long. `load` is None for a loader that may read anything. `is_confirmed` says
    whether an equal engine has named a fingerprint.
    """

    def __init__(self, load: Load | None, settings: Settings, is_confirmed: Callable[[str], bool]) -> None:
        self._load = load
        self._settings = settings
        self._is_confirmed = is_confirmed
        self._lock = threading.Lock()
        self._has_looked = False
        self._found: Fingerprints | None = None
        self._is_sure = False

    def __call__(self) -> Fingerprints | None:
        with self._lock:
            if not self._has_looked:
                self._has_looked = True
                # Files may have gone since the load, and an index may have become anything.
                with contextlib.suppress(OSError, ValueError, KeyError):
                    self._look()
            elif self._found and not self._is_sure:
                self._is_sure = self._is_confirmed(self._found.content)
            return self._found if self._is_sure else None

    def _look(self) -> None:
        if self._load is None or (chosen := checkpoint.find(self._load)) is None:
            return
        stamps = list(map(digests.stamp, chosen.files.values()))
        for may_guess in (True, False):
            found = digests.of_files(list(chosen.files.values()), self._settings, may_guess)
            by_name = {name: found[file].value for name, file in chosen.files.items()}
            content = of_digests(by_name)
            self._found = Fingerprints(content, chosen._replace(digests=by_name))
            is_loaded = chosen.is_as_loaded() and stamps == list(map(digests.stamp, chosen.files.values()))
            is_read = all(digest.is_sure for digest in found.values())
            self._is_sure = (is_loaded and is_read) or self._is_confirmed(content)
            # Reading a file that has changed since the load would not show what was loaded.
            if self._is_sure or not is_loaded:
                return


def of_digests(by_name: Mapping[str, bytes]) -> str:
    return hashlib.sha256(keys.encode(dict(by_name))).hexdigest()
