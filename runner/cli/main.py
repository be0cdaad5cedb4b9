"""The `rehearse` command. Each subcommand's module loads only when it is used, which keeps start-up short."""

import importlib
import signal
import sys
import traceback

import click

from runner.cli.output import report, say
from runner.common.disk import full_disk
from runner.common.errors import Exit, RehearseError
from runner.common.spelling import suggest
from runner.common.version import __version__

# Under each heading of --help, a command's name: the module in this package that defines it as `<name>_command`.
_SECTIONS = {
    "Start here": {"prove": "prove", "draft": "draft", "init": "init", "gate": "gate", "demo": "demo"},
    "Check your set-up": {"doctor": "doctor", "plan": "plan", "policy": "policy"},
    "Other ways to draft": {"run": "run", "mcp": "mcp", "shell": "shell", "batch": "batch"},
    "Review a run": {"list": "runs", "show": "runs", "report": "report", "verify": "verify", "sign": "verify"},
    "Merge": {"apply": "apply", "drift": "drift", "pair": "pair"},
    "Reproduce": {"replay": "replay", "rerun": "replay", "diverge": "replay"},
    "Read other agents' logs": {"forensics": "logs", "import": "logs", "export": "logs"},
    "Clean up": {"audit": "audit", "reap": "audit", "prune": "audit"},
    "Editor and shell": {"schema": "editors", "completion": "editors"},
}
COMMANDS = {name: module for section in _SECTIONS.values() for name, module in section.items()}


def _enable_logs(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        from runner.common import log

        context.meta["log_json"] = context.meta.get("log_json") or parameter.name == "log_json"
        log.enable(as_json=context.meta["log_json"])


def _log_options() -> list[click.Parameter]:
    return [
        click.Option(names, is_flag=True, expose_value=False, callback=_enable_logs, help=text)
        for names, text in (
            (["-v", "--verbose"], "Log to standard error."),
            (["--log-json"], "Log to standard error as JSON Lines."),
        )
    ]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS and cmd_name not in self.commands:
            command = getattr(importlib.import_module(f"runner.cli.{COMMANDS[cmd_name]}"), f"{cmd_name}_command")
            command.params += _log_options()
            self.add_command(command, cmd_name)
        return self.commands.get(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {suggest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The commands come first."""
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Each with its whole first sentence, which click would cut to one line."""
        width = max(map(len, COMMANDS))
        for heading, names in _SECTIONS.items():
            commands = ((name.ljust(width), self.get_command(ctx, name)) for name in names)
            with formatter.section(heading):
                formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in commands if each])


@click.group(cls=_LazyGroup, params=_log_options(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="rehearse %(version)s")
def cli() -> None:
    """Find out whether a change works, even if it changed the tests.

    rehearse runs a project's tests on disposable hosts, with the change and without it, and can run your coding agent
    on such a host too. It works in any clone, with no file to write.
    """


def exit_code_for(error: BaseException) -> int:
    """Say what went wrong, and return the code to exit with."""
    error = full_disk(error) or error
    if isinstance(error, RehearseError):
        report(error)
        return error.exit_code
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signal", signal.SIGINT)
    say(traceback.format_exc(), err=True)
    say("error: this is a bug in rehearse. Please report it, with the lines above.", colour="red", err=True)
    return Exit.BUG


def main() -> None:
    """Run the command line. A command returns its exit code, or None for success."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent ignored it, Python would give each child the status 0
    try:
        code = cli.main(prog_name="rehearse", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = Exit.BAD_INPUT
    except click.Abort as abort:
        code = 128 + getattr(abort.__cause__, "signal", signal.SIGINT)
    except Exception as error:
        code = exit_code_for(error)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the result stands
    sys.exit(code or 0)
