"""Headless Chromium, driven by its DevTools protocol, on a host that has no route out."""

import contextlib
import itertools
import json
import os

from harness.process import Process

OPTIONS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
           "--disable-background-networking", "--disable-component-update",
           "--disable-dev-shm-usage", "--remote-debugging-pipe"]


class Browser:
    """One tab. The protocol's messages are JSON, and each ends in a zero byte."""

    def __init__(self, process, commands):
        self._process = process
        self._commands = commands
        self._ids = itertools.count(1)
        self._session = {}
        tab = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=tab, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def _messages(self):
        return [json.loads(text) for text in self._process.stdout_bytes.split(b"\0")[:-1]]

    def call(self, method, **params):
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")

        def replies():
            return [reply for reply in self._messages() if reply.get("id") == number]

        self._process.wait_until(replies, f"it answered {method}")
        assert "result" in replies()[0], replies()
        return replies()[0]["result"]

    def events(self, name):
        return [event["params"] for event in self._messages() if event.get("method") == name]

    def open(self, path, width=1200, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800,
                  deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia",
                  features=[{"name": "prefers-color-scheme", "value": scheme}])
        loads = len(self.events("Page.loadEventFired"))
        self.call("Page.navigate", url=path.as_uri())
        self._process.wait_until(lambda: len(self.events("Page.loadEventFired")) > loads,
                                 "it loaded the page")

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def requests(self):
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def complaints(self):
        """Such as a bad attribute, or a request that the page's policy stopped."""
        return [event["entry"]["text"] for event in self.events("Log.entryAdded")]


@contextlib.contextmanager
def new_browser(host, folder):
    # Chromium reads descriptor 3 and writes descriptor 4. It cannot use its sandbox as root, which
    # the host's administrator always is, if only in a user namespace.
    command = [*host.as_admin, "sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", "chromium",
               *OPTIONS, f"--user-data-dir={folder}/profile", "--no-sandbox"]
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"):
        with Process(command, env={"HOME": str(folder)}, stdin=reader) as process:
            yield Browser(process, writer)
