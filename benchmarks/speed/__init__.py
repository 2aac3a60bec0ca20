"""What a token costs in tokenweir, beside smg and a plain byte relay.

One process on one core plays both the model server and the clients. The gateway under test sits between them, alone
on another core. `rows` says what is measured and `measures` says how. Linux only.
"""

from pathlib import Path

HOST = "127.0.0.1"
ROOT = Path(__file__).resolve().parents[2]
SCRATCH = ROOT / ".bench"


class BenchError(Exception):
    """A gateway failed or answered wrongly, so its figures would mean nothing."""
