"""Keys of versions 1 and 2, which described a model's files and names. Nothing else knows how they are made.

Chunks under them may be wrong, so each version is a writer that must be proved. An engine looks for them
only while it has those files in memory, and only for plain text. It first computes one such hit itself and
compares the two. The module for each engine says what its keys were, and must never change.
"""

from kvsidecar.engines._older.writers import OlderWriter, by_content, of_versions, without_paths

__all__ = ["OlderWriter", "by_content", "of_versions", "without_paths"]
