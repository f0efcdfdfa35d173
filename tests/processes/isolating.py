"""A node with isolated tasks."""

import ctypes
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

from onbeat import current_run
from tests.processes.application import build, serve

log = logging.getLogger("shop")


class Tasks:
    def __init__(self, app, folder):
        @app.task(isolate=True)
        def hang():
            """Holds the GIL, so no thread of its process can act for it."""
            command = subprocess.Popen(["sleep", "600"])
            draft = folder / f"{os.getpid()}.draft"
            draft.write_text(json.dumps([os.getpid(), command.pid]))
            draft.replace(folder / f"attempt-{current_run().attempt}.pids")
            ctypes.PyDLL(None).sleep(600)

        @app.task(isolate=True)
        def wait_for_file(name: str):
            print("waiting for the file")
            while not (folder / name).exists():
                current_run().sleep("20ms")

        @app.task
        def double(number: int) -> int:
            return 2 * number

        @app.task(isolate=True)
        def delegate(number: int) -> int:
            with app.lock(current_run().id):
                return double.enqueue(number).result(60)

        @app.task(isolate=True)
        def speak(number: int):
            log.info("<logged %d>", number)
            sys.stdout.write(f"<printed {number}>")

        @app.task
        def make_noise():
            for target in (log.info, lambda text: print(text, flush=True)):
                threading.Thread(target=chatter, args=[target], daemon=True).start()

        def chatter(say):
            for number in itertools.count():
                say(f"[{threading.get_ident()} {number}]")
                if (folder / "quiet").exists():
                    return

        self.hang, self.wait_for_file, self.delegate = hang, wait_for_file, delegate
        self.speak, self.make_noise = speak, make_noise


if __name__ == "__main__":
    # As a shell does for a foreground command, so that a test can send it a Ctrl-C.
    os.setpgid(0, 0)
    settings = json.loads(sys.argv[1])
    app, folder = build(settings), Path(settings["folder"])
    log.addHandler(logging.FileHandler(folder / "shop.log"))
    Tasks(app, folder)
    serve(app, settings)
