"""The command that dvc.yaml gives each stage. The work is in kilnline/branches/KIND/stages.py."""
