"""SeaweedFS, with authentication on. The rig itself reads and writes through the filer, beneath S3."""

import contextlib
import http.client
import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlencode

from rigs.harness import eventually, free_port
from rigs.stores import Store, object_name

BUCKET, PREFIX = "chunks", "team a/cache"
WRITER = {"access_key_id": "writer-id", "secret_access_key": "writer+hush/1"}
READER = {"access_key_id": "reader-id", "secret_access_key": "reader+hush/2"}
SERVICES = ("master", "volume", "filer", "s3")


class Rig(Store):
    def __init__(self, directory: Path, flags: Sequence[str] = ()) -> None:
        super().__init__(directory)
        self.flags = flags
        self.ports: dict[str, int] = {}
        for name in [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]:
            while (port := free_port()) in self.ports.values():
                pass
            self.ports[name] = port
        self.port = self.ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def url(self, bucket: str = BUCKET, **options: object) -> str:
        """It always has keys and an endpoint, so that a sidecar never goes looking for either."""
        query = urlencode({"endpoint": self.endpoint, **WRITER, **options}, quote_via=quote)
        return f"s3://{bucket}/{quote(PREFIX)}?{query}"

    def start(self) -> None:
        self.directory.mkdir(exist_ok=True)
        identities = [
            {
                "name": keys["access_key_id"],
                "credentials": [{"accessKey": keys["access_key_id"], "secretKey": keys["secret_access_key"]}],
                "actions": actions,
            }
            for keys, actions in [(WRITER, ["Read", "List", "Write"]), (READER, ["Read", "List"])]
        ]
        (self.directory / "s3.json").write_text(json.dumps({"identities": identities}))
        flags: dict[str, object] = {
            "dir": self.directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "filer.localSocket": self.directory / "f",
            "s3.localSocket": self.directory / "s",
            "s3.config": self.directory / "s3.json",
            "s3.port.iceberg": 0,
        }
        arguments = [f"-{name}={value}" for name, value in (flags | self.ports).items()]
        command = ["weed", f"-logdir={self.directory}", "server", "-s3", *arguments, *self.flags]
        # A new master makes its first volume at once, but holds up writes for 15 s if it wants more.
        process = self.spawn(command, WEED_MASTER_VOLUME_GROWTH_COPY_1="1")
        eventually(lambda: process.poll() is not None or self._works(), 90)
        if process.poll() is not None:
            raise RuntimeError(f"SeaweedFS did not start:\n{(self.directory / 'log').read_text()}")

    def read(self, key: bytes) -> bytes | None:
        status, data = self._request("filer", "GET", f"/buckets/{BUCKET}/{PREFIX}/{object_name(key)}")
        assert status in (200, 404), data
        return data if status == 200 else None

    def write(self, key: bytes, data: bytes) -> None:
        status, reply = self._request("filer", "PUT", f"/buckets/{BUCKET}/{PREFIX}/{object_name(key)}", data)
        assert status == 201, reply

    def remove(self, key: bytes) -> None:
        status, reply = self._request("filer", "DELETE", f"/buckets/{BUCKET}/{PREFIX}/{object_name(key)}")
        assert status == 204, reply

    def _works(self) -> bool:
        """The first write also makes the bucket."""
        with contextlib.suppress(ConnectionError):
            is_listening = self._request("s3", "GET", "/")[0] == 403
            return is_listening and self._request("filer", "PUT", f"/buckets/{BUCKET}/ready", b"1")[0] == 201
        return False

    def _request(self, service: str, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        port = self.ports[f"{service}.port"]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, quote(path), body)
            response = connection.getresponse()
            return response.status, response.read()
