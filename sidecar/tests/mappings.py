"""What the kernel says of a process's mappings."""

from pathlib import Path


def mapped(process, path, field="Rss"):
    """A field of a process's mapping of a file, in bytes."""
    lines = Path(f"/proc/{process}/smaps").read_text().partition(f" {path}\n")[2].splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
