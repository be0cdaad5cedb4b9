"""Claude Code."""

from collections.abc import Iterator
from typing import Any

from runner.agents.adapter import Adapter, Announced, Complained, Escaped, Event, Identified, Said
from runner.agents.child import Place
from runner.agents.toolbox import SERVER

_PREFIX = f"mcp__{SERVER}__"


class Claude(Adapter):
    install = "npm install --global @anthropic-ai/claude-code"
    announces = True

    def launch(self, place: Place, call_seconds: int) -> tuple[list[str], dict[str, str]]:
        command = [
            *(self.program, "--print", "--tools", "", "--strict-mcp-config", "--mcp-config", str(place.config)),
            *("--allowedTools", f"mcp__{SERVER}", "--permission-mode", "dontAsk", "--setting-sources", ""),
            *("--output-format", "stream-json", "--verbose", *self.arguments),
        ]
        return command, {"MCP_TOOL_TIMEOUT": str(call_seconds * 1000)}

    def _row(self, row: Any) -> Iterator[Event]:
        if row["type"] == "system" and row.get("subtype") == "init":
            yield Identified(row.get("claude_code_version"), row.get("model"))
            if own := [name for name in row["tools"] if not name.startswith(_PREFIX)]:
                yield Escaped(f"it has tools of its own: {', '.join(own)}")
            for server in row["mcp_servers"]:
                if server["name"] == SERVER and server["status"] != "connected":
                    yield Complained(f"its connection to the rehearsal's tools is {server['status']}")
        elif row["type"] == "assistant":
            from_the_program = row["message"].get("model") == "<synthetic>"  # such as an error of the API
            for block in row["message"]["content"]:
                if block["type"] == "text":
                    yield Complained(block["text"]) if from_the_program else Said(block["text"])
                elif block["type"] == "tool_use":
                    yield Announced(block["name"].removeprefix(_PREFIX), block["input"])
        elif row["type"] == "result" and row.get("is_error"):
            reason = row.get("result") or "; ".join(map(str, row.get("errors", ()))) or row["subtype"]
            yield Complained(reason, failed=True)
