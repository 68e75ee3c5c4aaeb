"""Controls a headless Chromium through its DevTools pipe."""

import fcntl
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--remote-debugging-pipe",
]
KEY_CODES = dict(Tab=9, Enter=13, End=35, Home=36, ArrowLeft=37, ArrowUp=38, ArrowRight=39, ArrowDown=40)


class Browser:
    def __init__(self):
        self.profile = tempfile.TemporaryDirectory()
        (child_input, commands), (responses, child_output) = os.pipe(), os.pipe()

        def redirect_pipes():
            for number, copy in enumerate(
                [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (child_input, child_output)], 3
            ):
                os.dup2(copy, number)

        self.process = subprocess.Popen(
            [CHROMIUM, *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={self.profile.name}"],
            preexec_fn=redirect_pipes,
            close_fds=False,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
        )
        os.close(child_input)
        os.close(child_output)
        self.commands, self.responses = open(commands, "wb"), open(responses, "rb", buffering=0)
        self.buffer, self.last_id, self.events, self.session = b"", 0, [], {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in "Page", "Runtime", "Network":
            self.send_command(f"{domain}.enable")

    def close(self):
        self.commands.close()
        self.process.wait()
        self.responses.close()
        shutil.rmtree(self.profile.name, ignore_errors=True)
        self.profile.cleanup()

    def receive_message(self):
        while b"\0" not in self.buffer:
            chunk = self.responses.read(1 << 20)
            assert chunk, "Chromium exited"
            self.buffer += chunk
        text, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(text))
        return self.events[-1]

    def send_command(self, method, **params):
        self.last_id += 1
        self.commands.write(
            json.dumps({"id": self.last_id, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        self.commands.flush()
        while (message := self.receive_message()).get("id") != self.last_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def get_events(self, method):
        """Returns the parameters of each `method` event since the page was opened."""
        return [event["params"] for event in self.events if event.get("method") == method]

    def open_file(self, path, width=1200):
        self.send_command(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self.events = []
        self.send_command("Page.navigate", url=Path(path).resolve().as_uri())
        while not self.get_events("Page.loadEventFired"):
            self.receive_message()

    def evaluate(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def map_elements(self, selector, expression):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => {expression})")

    def get_texts(self, selector):
        return [" ".join(text.split()) for text in self.map_elements(selector, "node.innerText ?? node.textContent")]

    def send_mouse_event(self, kind, selector, x_fraction=0.5):
        """Sends the event at `x_fraction` of the width of the first element that matches `selector`."""
        box = self.evaluate(
            f"(node => (node.scrollIntoView({{block: 'center'}}), node.getBoundingClientRect().toJSON()))"
            f"(document.querySelector({json.dumps(selector)}))"
        )
        self.send_command(
            "Input.dispatchMouseEvent",
            type=f"mouse{kind}",
            x=box["x"] + x_fraction * box["width"],
            y=box["y"] + box["height"] / 2,
            button="none" if kind == "Moved" else "left",
            clickCount=1,
        )

    def click_element(self, selector):
        self.send_mouse_event("Pressed", selector)
        self.send_mouse_event("Released", selector)

    def press_keys(self, selector, *keys):
        """Focuses `selector`, unless it is None, and presses `keys`."""
        if selector:
            self.map_elements(selector, "node.focus()")
        for key in keys:
            self.send_command(
                "Input.dispatchKeyEvent",
                type="keyDown",
                key=key,
                windowsVirtualKeyCode=KEY_CODES.get(key, 0),
                text="\r" if key == "Enter" else key if len(key) == 1 else "",
            )
            self.send_command("Input.dispatchKeyEvent", type="keyUp", key=key)

    def evaluate_when_printing(self, expression):
        """Prints the page, and returns the value of `expression` for the printed layout."""
        self.send_command("Emulation.setEmulatedMedia", media="print")
        self.evaluate(f"addEventListener('beforeprint', () => window.printResult = {expression}, {{once: true}})")
        self.send_command("Page.printToPDF", pageRanges="1")
        self.send_command("Emulation.setEmulatedMedia", media="")
        # The width has changed, so the page redraws in the second frame. That would cancel a click in progress.
        for _ in range(3):
            self.evaluate("new Promise(requestAnimationFrame)")
        return self.evaluate("printResult")

    def type_text(self, selector, text):
        self.map_elements(selector, "(node.focus(), node.select())")
        self.send_command("Input.insertText", text=text)
        self.press_keys(None, "Enter")
