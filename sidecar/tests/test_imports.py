"""No folder of the sidecar or of the client crate imports in a circle.

A folder's parts are its files and its subfolders. One part depends on another if it names an item that the
other defines, through `use` or a path. A re-export is followed to the item, and is no dependency.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PROSE = re.compile(r"""//[^\n]*|/\*.*?\*/|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
# rustfmt closes a module on a line of its own, so no braces have to be counted.
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{$.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\b(pub\S* )?use ([^;]+);")
PATH = re.compile(r"(?<![\w.])(?<!::)\w+(?:::\w+)*")

Name = tuple[str, ...]


def imported(tree: str) -> Iterator[tuple[str, Name]]:
    """Flattens the tree of a `use` into the names that it binds, each with its path."""
    prefixes: list[Name] = [()]
    for text, alias, end in re.findall(r"([\w:*]*)(?: as (\w+))?\s*([{},])", tree + ","):
        path = prefixes[-1] + tuple(filter(None, text.split("::")))
        if end == "{":
            prefixes.append(path)
        elif text:
            path = path[:-1] if text == "self" else path
            yield alias or path[-1], path
        if end == "}":
            prefixes.pop()


class Crate:
    """The modules of a crate, less its tests, and the paths that each of them names."""

    def __init__(self, source: Path) -> None:
        self.files: dict[Name, Path] = {}
        self.bound: dict[Name, dict[str, Name]] = defaultdict(dict)
        self.named: dict[Name, set[Name]] = defaultdict(set)
        for file in sorted(source.rglob("*.rs")):
            parts = file.relative_to(source).with_suffix("").parts
            if "tests" not in parts and parts != ("main",):
                module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
                self.files[module] = file.relative_to(source)
                self.read(module, TEST_MODULE.sub("", PROSE.sub("", file.read_text())))

    def read(self, module: Name, code: str) -> None:
        for public, tree in USE.findall(code):
            for name, path in imported(tree):
                self.bound[module][name] = path
                if not public:
                    self.named[module].add(path)
        for text in PATH.findall(USE.sub("", code)):
            path = tuple(text.split("::"))
            # A lone word that is not imported is a variable, even if a module has that name too.
            if len(path) > 1 or (text in self.bound[module] and (*module, text) not in self.files):
                self.named[module].add(path)

    def home(self, module: Name, path: Name) -> Name:
        """The module that defines what `module` calls `path`. A foreign item counts as its importer's."""
        for index, word in enumerate(path):
            if word == "crate":
                module = ()
            elif word == "super":
                module = module[:-1]
            elif (*module, word) in self.files:
                module = (*module, word)
            elif word in self.bound[module] and self.bound[module][word][0] != word:
                return self.home(module, self.bound[module][word] + path[index + 1 :])
            elif word != "self":
                break
        return module

    def circles(self) -> list[str]:
        """One circle for each folder that has any, with a file and a path for each step."""
        folders: dict[Name, dict[Name, dict[Name, str]]] = defaultdict(lambda: defaultdict(dict))
        for module, paths in self.named.items():
            for path in sorted(paths):
                if (home := self.home(module, path)) != module:
                    depth = next(n for n in range(len(module) + 1) if module[: n + 1] != home[: n + 1])
                    step = f"{self.files[module]} names {'::'.join(path)}"
                    folders[module[:depth]][module[: depth + 1]].setdefault(home[: depth + 1], step)
        found = []
        for parts in folders.values():
            try:
                TopologicalSorter(parts).prepare()
            except CycleError as error:
                circle = error.args[1][::-1]
                found.append(", ".join(sorted(parts[a][b] for a, b in pairwise(circle))))
        return found


@pytest.mark.parametrize("source", ["sidecar/src", "shim-python/client/src"])
def test_no_folder_imports_in_a_circle(source: str) -> None:
    crate = Crate(REPOSITORY / source)
    assert crate.files
    circles = crate.circles()
    assert not circles, "\n".join(circles)


@pytest.mark.parametrize(
    ("pages", "circles"),
    [
        ("", []),
        ("// See crate::store::Store.\n#[cfg(test)]\nmod tests {\n    use crate::store::Store;\n}", []),
        (
            "use super::{Pool, pages};",
            ["pool/open.rs names super::pages::Page, pool/pages.rs names super::Pool"],
        ),
        ("fn f(_: crate::store::Store) {}", ["pool/pages.rs names crate::store::Store, store.rs names Pool"]),
    ],
)
def test_a_circle_is_found_through_paths_and_re_exports(
    tmp_path: Path, pages: str, circles: list[str]
) -> None:
    (tmp_path / "pool").mkdir()
    for name, code in {
        "lib.rs": "mod pool;\nmod store;",
        "store.rs": "use crate::pool::Pool;\npub struct Store(Pool);",
        "pool/mod.rs": "mod open;\nmod pages;\npub use self::open::Pool;",
        "pool/open.rs": "pub struct Pool(super::pages::Page);",
        "pool/pages.rs": f"pub struct Page;\n{pages}",
    }.items():
        (tmp_path / name).write_text(code)
    assert Crate(tmp_path).circles() == circles
