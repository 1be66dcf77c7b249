"""Runs in the verifier's environment, and answers each line of arguments with a line of report.

SentryWard would start a process for each reference, and importing PyTorch there takes a third of
a typical case's time. Here it is imported once.
"""

import contextlib
import io
import json
import subprocess
import sys
import types
from unittest import mock

from sentryward import _capture_reference, api


def capture_in_this_process(command, **_):
    _python, _dash_m, *argv = command
    printed, status = io.StringIO(), 0
    with mock.patch("sys.argv", argv), contextlib.redirect_stdout(printed):
        try:
            _capture_reference.main()
        except SystemExit as error:
            status = error.code
    return subprocess.CompletedProcess(command, status, printed.getvalue().encode(), b"")


if __name__ == "__main__":
    api.subprocess = types.SimpleNamespace(**vars(subprocess) | {"run": capture_in_this_process})
    for line in sys.stdin:
        print(json.dumps(api.verify(**json.loads(line))), flush=True)
