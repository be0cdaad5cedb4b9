"""One host of a rehearsal, from its lease to its residue: made, given the base, set up, and torn down."""

from dataclasses import dataclass

from runner.hosts.client import Client, Execution, Touched
from runner.hosts.host import Host
from runner.hosts.protocol import Backend, Spec
from runner.model.errors import HostError, SetupError
from runner.record import store
from runner.record.recorder import Recorder
from runner.record.results import Effects, Result, Status
from runner.rehearsal.changes import Tracker
from runner.rehearsal.inputs import Inputs
from runner.rehearsal.interrupts import Interrupts
from runner.rehearsal.observer import Observer
from runner.residue import findings
from runner.residue.leases import Lease


@dataclass(frozen=True)
class Context:
    """What the hosts of one run share."""

    inputs: Inputs
    lease: Lease
    recorder: Recorder
    observer: Observer
    interrupts: Interrupts


class Stage:
    """`tear_down` must follow `open`, even one that raised."""

    client: Client
    tracker: Tracker

    def __init__(self, context: Context, role: str) -> None:
        self.role, self.inputs = role, context.inputs
        self.host: Host | None = None
        self._context, self._record = context, context.recorder.record
        self._ran_commands = False

    def open(self, backend: Backend) -> None:
        context, inputs = self._context, self.inputs
        with context.interrupts.allowed():
            self._start(backend)
            context.observer.progress(f"Sending {len(inputs.base.paths)} files to the {self.role} host")
            self.client.load(inputs.base.stream())
        shadowed = self.client.configure(inputs.ledger.env, inputs.packages)
        if shadowed and self.role == "draft":
            context.observer.notice(
                f"{', '.join(shadowed)} is installed too; PYTHONPATH puts the workspace's copy first"
            )
        self.tracker = Tracker(self.client, inputs.base, inputs.referee, context.recorder.directory)
        if inputs.ledger.setup:
            self._set_up()

    def execute(self, command: str, timeout: float | None = None) -> Execution:
        limits, context = self.inputs.limits, self._context
        self._ran_commands = True
        timeout = min(timeout or limits.timeout, limits.timeout)
        return self.client.run(command, timeout, limits.output, context.observer.output, context.interrupts.pending)

    def run_own(self, kind: str, command: str, **fields: object) -> Execution:
        """A set-up or proving command: the human's, so it is not judged. The caller records how it ended."""
        self._context.interrupts.check()
        self._context.observer.command(kind, command)
        try:
            execution = self.execute(command)
        except HostError as error:
            self.record_own(kind, command, Result(status="lost", stderr=error.message), **fields)
            raise
        self._context.interrupts.check()  # a command that was killed for it has neither passed nor failed
        return execution

    def record_own(self, kind: str, command: str, result: Result, **fields: object) -> None:
        self._record(kind, role=self.role, command=command, **fields, result=result.to_json())

    def tear_down(self, *, sweep: bool = False) -> None:
        """List what is inside, destroy the host, and look from outside. Nothing stops the host's destruction."""
        host, self.host = self.host, None
        if host is None:
            return
        self._context.observer.progress(f"Tearing down the {self.role} host")
        found: list[findings.Item] = []
        leftover: list[findings.Item] = []
        unknown: list[str] = []
        try:
            if self._ran_commands:
                found, leftover = self._inspect(host, sweep)
        except HostError as error:
            unknown.append(f"the {self.role} host's inventory failed: {error.message}")
            raise
        finally:
            try:
                survivors = host.close()
                leftover += findings.left_outside(survivors)
                if not survivors:
                    self._context.lease.release(host.spec.label)
            except HostError as error:
                unknown.append(f"the {self.role} host could not be seen to be gone: {error.message}")
            if host.description or leftover or unknown:
                self._record("residue", role=self.role, found=found, leftover=leftover, unknown=unknown)

    def _inspect(self, host: Host, sweep: bool) -> tuple[list[findings.Item], list[findings.Item]]:
        inventory = self.client.inventory()  # this ends every process, so nothing can write after the sweep
        if sweep and (effects := self.tracker.absorb(self.client.sweep())) != Effects():
            self._record("sweep", role=self.role, **effects.to_json())
        strays = (f"{host.places['workspace']}/{path}" for path in self.tracker.strays)
        return findings.found_inside(self.role, inventory, strays), findings.around(self.role, inventory)

    def _start(self, backend: Backend) -> None:
        context, inputs = self._context, self.inputs
        context.observer.progress(f"Starting the {self.role} host")
        backend.connect()
        runtime, bundle = inputs.ledger.runtime, inputs.bundle
        with context.interrupts.held():
            spec = Spec(
                label=context.lease.take(self.role, inputs.limits.lifetime, backend.address),
                limits=inputs.limits,
                waived=inputs.waived,
                language=runtime.language if runtime else bundle.environment.get("language"),
                version=runtime.version if runtime else None,
                clone=str(bundle.root) if bundle.root else None,
                private=tuple(map(str, (*bundle.private_paths, store.home(), context.recorder.directory.path))),
                top_level=tuple(dict.fromkeys(path.partition("/")[0] for path in inputs.base.paths))[:1000],
                compare_surroundings=context.recorder.tally.start["mode"] != "demo",  # its commands are known
                progress=context.observer.progress,
            )
            self.host = Host(backend, spec)
        context.interrupts.check()
        self.client = self.host.open()
        with context.interrupts.held():
            self._record("host", role=self.role, **self.host.description)
        context.interrupts.check()

    def _set_up(self) -> None:
        touched: dict[str, Touched] = {}
        for command in self.inputs.ledger.setup:
            execution = self.run_own("setup", command)
            self.record_own("setup", command, result_of(execution))
            if status_of(execution) != "ok":
                ending = "timed out" if execution.timed_out else "failed"
                raise SetupError(f"the set-up command {ending}: {command}", hint="Correct the ledger's `setup`.")
            touched.update((each.path, each) for each in execution.touched)
        restored = self.tracker.after_set_up(touched.values())
        if restored and self.role == "draft":
            self._context.observer.notice(f"set-up changed writable files, which were put back: {', '.join(restored)}")


def status_of(execution: Execution) -> Status:
    return "timeout" if execution.timed_out else "ok" if execution.exit_code == 0 else "failed"


def result_of(execution: Execution, effects: Effects | None = None) -> Result:
    return Result(
        **vars(effects or Effects()),
        status=status_of(execution),
        exit_code=execution.exit_code,
        signal=execution.signal,
        stdout=execution.stdout,
        stderr=execution.stderr,
        truncated=execution.truncated,
        stdout_bytes=execution.sizes[0],
        stderr_bytes=execution.sizes[1],
        duration_ms=round(execution.seconds * 1000),
    )
