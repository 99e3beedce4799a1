"""Ends a deployment's run when the worker or `kilnline serve` that started it dies."""

import os
import signal
import threading
import time

_GRACE_SECONDS = 10  # to tell the server, which may have died too


def end_with_worker() -> None:
    """Watch the parent process. Prefect would leave the run going, with nobody to cancel it."""
    if "PREFECT__FLOW_RUN_ID" not in os.environ:  # a user's own process called the flow
        return
    worker = os.getppid()

    def watch() -> None:
        while os.getppid() == worker:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
