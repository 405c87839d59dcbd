"""Writes every fault into a tree at once. Each is off until an environment variable names it."""

from pathlib import Path

from put_back.faults import OF_FLEETS, OF_TIERS

VARIABLE = "KVSIDECAR_DEV_FAULT"


def planted(root: Path) -> dict[str, str]:
    """The new text of each file that has a fault."""
    texts: dict[str, str] = {}
    for name, edits in (OF_FLEETS | OF_TIERS).items():
        is_on = f'std::env::var("{VARIABLE}").is_ok_and(|fault| fault == "{name}")'
        for edit in edits:
            text = texts.get(edit.path) or (root / edit.path).read_text()
            old = edit.before + edit.right
            if text.count(old) != 1:
                raise ValueError(f"{name}: {edit.path} has {old!r} {text.count(old)} times")
            new = f"{edit.before}(if {is_on} {{ {edit.wrong} }} else {{ {edit.right} }})"
            texts[edit.path] = text.replace(old, new)
    return texts
