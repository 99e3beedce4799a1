"""Prefect flows over the DAG in dvc.yaml. Nothing else imports Prefect."""
