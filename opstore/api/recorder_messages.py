"""The messages that the recorder process of `opstore.record()` sends to its parent.

Each message is one line of JSON on a dedicated pipe. `{"started": SESSION_NAME}` is sent once
sampling is enabled. `{"failed": ERROR_MESSAGE}` is the last message, before or after `started`.
A recorder that succeeds closes the pipe and exits with status 0.
"""

import json
from typing import Literal, TextIO

type MessageKind = Literal["started", "failed"]


def send_message(pipe: TextIO, kind: MessageKind, text: str) -> None:
    """Write one message to `pipe` and flush it."""
    print(json.dumps({kind: text}), file=pipe, flush=True)


def receive_message(pipe: TextIO) -> dict[MessageKind, str]:
    """Block until the next message arrives. Return an empty dictionary at end of file."""
    line = pipe.readline()
    return json.loads(line) if line else {}
