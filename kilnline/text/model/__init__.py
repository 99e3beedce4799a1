"""Text adds nothing to `kilnline.lm`; dvc.yaml expects this folder in every branch."""
