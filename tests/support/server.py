"""A server in the test's own process, so that a test can write the model's replies."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn
from served import wait_for

from rlx_run.options.commands import ServerOptions
from rlx_run.server import app
from support.app import CHATML, app_for


@contextmanager
def in_this_process(weights, defaults=CHATML, api_key=(), **model):
    options = ServerOptions(port=0, api_key=api_key)
    made, runner = app_for(weights, options, defaults, **model)
    running = uvicorn.Server(uvicorn.Config(made, log_level="error"))
    with app.bind(options) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        wait_for(lambda: running.started)
        try:
            yield SimpleNamespace(url=url, runner=runner)
        finally:
            running.should_exit = True
            thread.join()
