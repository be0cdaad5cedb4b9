"""`rehearse run`."""

from typing import TYPE_CHECKING

import click

from runner.cli.agent_options import agent_options, script_options
from runner.cli.host_options import run_options
from runner.cli.output import json_option
from runner.rehearsal.options import Options

if TYPE_CHECKING:
    from runner.rehearsal.agent import Agent
    from runner.rehearsal.script import Script


@click.command()
@run_options
@script_options
@agent_options
@json_option
def run_command(options: Options, script: "Script", agent: "Agent | None", as_json: bool) -> int:
    """Run a draft on a disposable host, prove it on a fresh one, and write a receipt.

    With no draft, it runs the proof on the base. An agent starts after any patch, steps and commands.

    \b
    Examples:
      rehearse run --read . -c 'python -m pytest'
      rehearse run --ledger ledger.yaml --given failing-test.diff --patch fix.diff
      rehearse run --agent claude --prompt prompt.md -- --model opus
    """
    from runner.cli.conduct import conduct

    if agent is None:
        return conduct(options, script, as_json=as_json).exit_code
    from runner.agents.preceded import Preceded

    return conduct(options, Preceded(script, agent), as_json=as_json).exit_code
