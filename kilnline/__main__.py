"""`python -m kilnline`, for a checkout that is not installed."""

import sys

from kilnline.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
