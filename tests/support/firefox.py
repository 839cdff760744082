"""Headless Firefox, driven through Marionette: length-prefixed JSON on a loopback socket."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.machine import require_program

_START_TIMEOUT_SECONDS = 60
_PREFERENCES = {
    "marionette.port": 0,  # Firefox writes the port that it chose to MarionetteActivePort.
    "network.dns.disabled": True,
    "network.connectivity-service.enabled": False,
}


class Firefox:
    """A Marionette session."""

    def __init__(self, stream) -> None:
        self._stream = stream
        self._read_message()
        self.send_command("NewSession", timeouts={"implicit": 10_000})

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def send_command(self, name: str, **parameters):
        """Run the WebDriver command `name` and return its value. An error fails the test."""
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert not error, error
        return result.get("value")

    def find_element(self, selector: str) -> str:
        """Wait for an element that matches `selector`, and return its id."""
        (element_id,) = self.send_command(
            "FindElement", using="css selector", value=selector
        ).values()
        return element_id

    def click_element(self, selector: str) -> None:
        """Click the first element that matches `selector`."""
        self.send_command("ElementClick", id=self.find_element(selector))

    def read_text(self, selector: str) -> str:
        """Return the rendered text of the first element that matches `selector`."""
        return self.send_command("GetElementText", id=self.find_element(selector))

    def run_script(self, script: str):
        """Return the result of the function body `script` in the page."""
        return self.send_command("ExecuteScript", script=script, args=[])


@contextmanager
def launch_firefox(profile_directory: Path) -> Iterator[Firefox]:
    """Yield a session in a new Firefox, whose profile is created in `profile_directory`."""
    profile_directory.mkdir()
    (profile_directory / "user.js").write_text(
        "".join(
            f'user_pref("{key}", {json.dumps(value)});\n' for key, value in _PREFERENCES.items()
        )
    )
    command = [require_program("firefox-esr"), "--headless", "--marionette", "--no-remote"]
    port_file = profile_directory / "MarionetteActivePort"
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    with subprocess.Popen(
        [*command, "--profile", profile_directory],
        env={"HOME": str(profile_directory), "PATH": "/usr/bin:/bin"},
    ) as process:
        try:
            while not (port_file.exists() and port_file.read_text()):
                assert process.poll() is None, f"Firefox exited with status {process.returncode}"
                assert time.monotonic() < deadline, f"Firefox did not write {port_file}"
                time.sleep(0.1)
            address = "127.0.0.1", int(port_file.read_text())
            with (
                socket.create_connection(address, _START_TIMEOUT_SECONDS) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.kill()
