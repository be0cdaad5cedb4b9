"""Runs to review, and ways to alter them."""

import hashlib
import json
import subprocess

from tests.support import FIX, rehearse, transcript


def recorded(project, *commands, name="run", flags=()):
    out = project.parent / name
    steps = [word for command in commands or ("echo one", FIX) for word in ("-c", command)]
    rehearse("run", "--out", out, *flags, *steps, cwd=project)
    return out


def rewrite(run, change):
    """Alter the transcript as a forger would: chain it again, and give the receipt the new head."""
    lines, head, text = transcript(run), None, ""
    change(lines)
    for seq, line in enumerate(lines):
        data = json.dumps({**line, "seq": seq, "prev": head})
        head, text = hashlib.sha256(data.encode()).hexdigest(), f"{text}{data}\n"
    (run / "transcript.jsonl").write_text(text)
    edit_json(run / "receipt.json", lambda receipt: receipt["transcript"].update(head=head))


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def new_signer(folder, name):
    """A private key, and an allowed-signers file that holds only it."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", folder / name], check=True)
    (folder / f"{name}.allowed").write_text(f"{name}@example.com {(folder / f'{name}.pub').read_text()}")
    return folder / name, folder / f"{name}.allowed"
