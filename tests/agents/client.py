"""A small MCP client. As a program, it runs the Python in its first argument, with `call` and `prompt` at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path


class Client:
    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        self.sent = 0

    def initialize(self):
        client = {"name": "test-client", "version": "1.2"}
        result = self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.send(method="notifications/initialized")
        return result

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def begin(self, method, **params):
        self.sent += 1
        self.send(id=self.sent, method=method, params=params)
        return self.sent

    def ask(self, method, **params):
        return self.result(self.begin(method, **params))

    def result(self, wanted):
        return next(reply for reply in map(json.loads, self.process.stdout) if reply.get("id") == wanted)["result"]

    def call(self, name, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments)["content"][0]["text"]


if __name__ == "__main__":
    server = json.loads(Path(os.environ["REHEARSE_MCP_CONFIG"]).read_text())["mcpServers"]["rehearsal"]
    client = Client([server["command"], *server["args"]])
    client.initialize()
    sys.stdout.reconfigure(line_buffering=True)
    exec(sys.argv[1], {"call": client.call, "client": client, "prompt": sys.stdin.read(), "os": os, "sys": sys})
