# The flows on a work pool, for a worker on another machine. See docs/prefect.md.
#   prefect work-pool create kilnline --type process
#   prefect deploy --all
# On the worker's machine, in its clone of this project:
#   KILNLINE_ORIGIN=$PWD prefect worker start --pool kilnline
name: kilnline

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $KILNLINE_ORIGIN }}"

deployments:
  - name: pool
    entrypoint: flows.pipeline.pipeline
    work_pool: {name: kilnline}
  - name: pool
    entrypoint: flows.pipeline.sweep
    work_pool: {name: kilnline}
