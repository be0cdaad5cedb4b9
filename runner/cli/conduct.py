"""Running an agent from the command line, through to the summary and the exit code."""

import contextlib

from runner.cli.live import Live
from runner.cli.output import print_json, report, say
from runner.cli.summary import print_summary
from runner.model.errors import RehearseError
from runner.record.receipt import Receipt
from runner.rehearsal.agent import Agent
from runner.rehearsal.lifecycle import Run
from runner.rehearsal.options import Options


def conduct(options: Options, agent: Agent, *, as_json: bool = False) -> Receipt:
    """An error that left a receipt is told with it. One that left none, or is a bug, is raised."""
    live = Live(quiet=as_json)
    run = Run(options, agent, live)
    try:
        with run:
            live.clear()
            agent.draft(run)
    except (RehearseError, KeyboardInterrupt) as error:
        if run.receipt is None:
            raise
        if isinstance(error, RehearseError):
            live.clear()
            report(error)
    finally:
        live.clear()
        with contextlib.suppress(BrokenPipeError):
            if run.receipt and as_json:
                print_json(run.receipt.model_dump())
            elif run.receipt:
                say()
                print_summary(run.receipt, run.directory)
    assert run.receipt
    return run.receipt
