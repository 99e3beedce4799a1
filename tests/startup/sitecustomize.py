"""Every Python that a test starts loads this first, through PYTHONPATH.

The tests start thousands, and each would spend a third of its imports' time scanning DVC's,
Prefect's or torch's lasting objects for garbage. test_install.py runs without it.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # spares the scan at exit
