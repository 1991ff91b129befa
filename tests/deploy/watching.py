"""Running `cspca watch` as a site would."""

import os
import signal
import subprocess
import sys

from cspca.cli import main

# Importing takes far longer than a study, so one process imports, and forks a watcher for each line.
_FORKER = """
import os, sys
import cspca.cli, cspca.deploy.watcher, highdicom, torch._dynamo
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        os._exit(cspca.cli.main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


class Watch:
    """Calling it polls once, and gives the exit status."""

    def __init__(self, url, bundle, out):
        self.url, self.bundle, self.out = url, bundle, out

    def words(self, *options):
        given = "--bundle", self.bundle, "--out", self.out, "--allow_demo_weights", "true", "--settle", 0
        return ["watch", self.url, *map(str, (*given, *options))]

    def __call__(self, *options):
        return main(self.words("--once", *options))


class Processes:
    """Watchers that can be killed, one after another."""

    def __init__(self, words):
        command = [sys.executable, "-c", _FORKER, *words]
        self._forker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._pid = None

    def __enter__(self):
        return self

    def start(self):
        print(file=self._forker.stdin, flush=True)
        self._pid = int(self._forker.stdout.readline())

    def kill(self, how=signal.SIGKILL):
        os.kill(self._pid, how)

    def wait(self):
        status, self._pid = int(self._forker.stdout.readline()), None
        return status

    def __exit__(self, *_):
        if self._pid:
            self.kill()
        self._forker.communicate()
