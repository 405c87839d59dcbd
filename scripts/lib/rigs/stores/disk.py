from pathlib import Path

from rigs.stores import Store


class Rig(Store):
    def url(self, size: str = "1GiB") -> str:
        return f"{self.directory.as_uri()}?size={size}"

    def start(self) -> None:
        self.directory.mkdir(exist_ok=True)

    def path(self, key: bytes) -> Path:
        return self.directory / "1" / key.hex()[:2] / f"{key.hex()}.kv"

    def files(self) -> list[Path]:
        return [path for path in self.directory.rglob("*") if path.is_file()]

    def read(self, key: bytes) -> bytes | None:
        return self.path(key).read_bytes() if self.path(key).exists() else None

    def write(self, key: bytes, data: bytes) -> None:
        self.path(key).write_bytes(data)
