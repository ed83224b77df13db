"""The mailbox, with a mock of the MPI communicator."""

from tests.support.launch import run_python

# It runs in a subprocess, since importing the mailbox starts MPI.
PROGRAM = """
import time
from contextlib import nullcontext
from types import SimpleNamespace
from mpigbdt.parallel import mailbox

pending_messages = [(mailbox._PAYLOAD, "fit")] * 1000

def receive_slowly(tag):
    time.sleep(0.002)
    return pending_messages.pop()

mpi_comm = SimpleNamespace(size=3, Iprobe=lambda tag: bool(pending_messages), recv=receive_slowly)
payloads = mailbox.Mailbox(mpi_comm, nullcontext()).take_payloads()
print(len(payloads))
"""


def test_poll_returns_although_messages_keep_arriving():
    process = run_python("-c", PROGRAM)
    assert process.returncode == 0, process.stderr
    assert 3 <= int(process.stdout) < 100
