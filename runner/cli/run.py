"""`rehearse run`."""

import click

from runner.cli.host_options import run_options
from runner.cli.output import json_option
from runner.rehearsal.options import Options


@click.command()
@run_options
@click.option("--patch", metavar="PATCH", help="A draft to apply first. It is held to the write scope.")
@click.option("--steps", metavar="FILE", help='Tool calls to make next: JSON Lines of {"name", "args"}.')
@click.option("-c", "--command", "commands", multiple=True, metavar="COMMAND", help="A command to run after those.")
@click.option("--keep-going", is_flag=True, help="Go on after a step that is not ok.")
@json_option
def run_command(
    options: Options, patch: str | None, steps: str | None, commands: tuple[str, ...], keep_going: bool, as_json: bool
) -> int:
    """Run a draft on a disposable host, prove it on a fresh one, and write a receipt.

    With no draft, it runs the proof on the base.

    \b
    Examples:
      rehearse run --read . -c 'python -m pytest'
      rehearse run --ledger ledger.yaml --given failing-test.diff --patch fix.diff
    """
    from runner.bundle.patches import MAX_PATCH_BYTES
    from runner.cli.conduct import conduct
    from runner.model.documents import Document
    from runner.rehearsal.script import Script

    draft = None if patch is None else Document.read(patch, limit=MAX_PATCH_BYTES)
    script = Script.of(draft, None if steps is None else Document.read(steps), commands, keep_going)
    return conduct(options, script, as_json=as_json).exit_code
