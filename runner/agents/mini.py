"""mini-swe-agent. It has no MCP client, so it loads the classes in mini_bridge."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.agents.adapter import Adapter, Complained, Event, Identified, Said
from runner.agents.child import Place


class Mini(Adapter):
    install = "pipx install mini-swe-agent"

    def launch(self, place: Place, call_seconds: int) -> tuple[list[str], dict[str, str]]:
        # A copy, so that mini's path gains this one module and none of rehearse's packages.
        shutil.copyfile(Path(__file__).with_name("mini_bridge.py"), place.root / "rehearse_bridge.py")
        command = [
            *(self.program, *self.arguments, "--task", "The bridge supplies the prompt."),
            *("--agent-class", "rehearse_bridge.Agent", "--environment-class", "rehearse_bridge.Environment"),
        ]
        return command, {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(place.root), os.environ.get("PYTHONPATH")])),
            "REHEARSE_SOCKET": str(place.socket),
            "REHEARSE_PROMPT_FILE": str(place.prompt),
            "MSWEA_CONFIGURED": "true",  # or it would ask questions
            "MSWEA_SILENT_STARTUP": "1",
            "TYPER_STANDARD_TRACEBACK": "1",
        }

    def _row(self, row: Any) -> Iterator[Event]:
        if row["type"] == "identity":
            yield Identified(row["version"], row["model"])
        elif row["type"] == "message":
            yield Said(row["text"])
        elif row["type"] == "exit" and row["status"] != "Submitted":
            yield Complained(row["status"], failed=True)
