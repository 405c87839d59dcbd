"""Stands for an engine where a real one would be too slow. Its image has no shim.

`/put/NAME/COUNT` and `/get/NAME/COUNT` answer how many chunks of 1 MiB were stored, or came back right.
"""

import hashlib
import json
import signal
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import kvsidecar

client = kvsidecar.Client(timeout=60)


def payload(key):
    return key * (1 << 15)


def answer(action, name="", count="0"):
    keys = [hashlib.sha256(f"{name}/{index}".encode()).digest() for index in range(int(count))]
    if action == "put":
        return [client.put(keys, list(map(payload, keys))), client.flush(120)]
    if action == "get":
        buffers = [bytearray(1 << 20) for _ in keys]
        filled = client.get_into(keys, buffers)
        return sum(buffer == payload(key) for key, buffer in zip(keys[:filled], buffers, strict=False))
    return client.stats() if action == "stats" else "ok"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps(answer(*self.path[1:].split("/"))).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


class Server(HTTPServer):
    address_family = socket.AF_INET6


if __name__ == "__main__":
    # The first process of a container ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    Server(("::", 8000), Handler).serve_forever()
