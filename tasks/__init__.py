"""One thin module per DVC stage, run as `python -m tasks BRANCH STAGE`."""
