# The conventions of schedulers, from their source. docs/profiles.md says when they apply.
# Each that matches gives its attributes, and the first that finds a main container decides.

# Spark. Its own container is found by its environment first, since Spark moves it to the end of a pod template's list.
# A driver in client mode can be an Argo step, whose first container is Argo's own.
- selectors:
    - "spark-role in (driver,executor),!workflows.argoproj.io/workflow"
    - "kyuubi-unique-tag,spark-app-selector,!workflows.argoproj.io/workflow"
  else_first_container: true

# Dagster: run workers, step workers and k8s_job_op.
- selectors: [dagster/run-id]
  main_containers: [dagster]
  else_first_container: true
  copy_labels: [dagster/run-id, dagster/job, dagster/op, dagster/code-location]

# Prefect.
- selectors: [prefect.io/flow-run-id]
  main_containers: [prefect-job]
  else_first_container: true
  copy_labels: [prefect.io/flow-run-id, prefect.io/flow-run-name, prefect.io/flow-name, prefect.io/deployment-id]

# Tekton. It stops sidecars by swapping their image, so they end with any code. The steps after one that is killed wait
# for it for ever.
- selectors: [tekton.dev/taskRun]
  main_containers: ["step-*"]
  ends_at_first_failure: true
  copy_labels:
    - tekton.dev/taskRun
    - tekton.dev/taskRunUID
    - tekton.dev/pipelineRun
    - tekton.dev/pipelineRunUID
    - tekton.dev/pipelineTask

# Kubeflow's MPI operators take the first container, whatever its name.
- selectors: ["training.kubeflow.org/operator-name in (mpi-operator,mpijob-controller)"]
  else_first_container: true

# Kubeflow's training operator.
- selectors: [training.kubeflow.org/job-name]
  main_containers: [pytorch, tensorflow, mpi, xgboost, paddle, jax, mxnet, node]
  copy_labels:
    - training.kubeflow.org/job-name
    - training.kubeflow.org/replica-type
    - training.kubeflow.org/replica-index

# Kubeflow Trainer, whose pods have only JobSet's labels. It names each container after its replicated job.
- selectors: [jobset.sigs.k8s.io/replicatedjob-name=node]
  main_containers: [node]
- selectors: ["jobset.sigs.k8s.io/replicatedjob-name in (dataset-initializer,model-initializer)"]
  main_containers: [dataset-initializer, model-initializer]

# JobSet has no convention for containers.
- selectors: [jobset.sigs.k8s.io/jobset-name]
  copy_labels:
    - jobset.sigs.k8s.io/jobset-name
    - jobset.sigs.k8s.io/jobset-uid
    - jobset.sigs.k8s.io/replicatedjob-name
    - jobset.sigs.k8s.io/job-index
    - jobset.sigs.k8s.io/restart-attempt

# A RayJob in sidecar mode. Its submitter ends with the job, beside the head, which runs on.
- selectors: [ray.io/node-type=head]
  main_containers: [ray-job-submitter]
  needs_first_other_container: true
  ends_at_first_failure: true

# Ray: heads, workers and a RayJob's submitter.
- selectors: [ray.io/cluster, ray.io/node-type, ray.io/originated-from-crd]
  else_first_container: true
  copy_labels: [ray.io/cluster, ray.io/group, ray.io/node-type, ray.io/originated-from-cr-name]

# Flink's native deployment, whose label `app` is the cluster's ID.
- selectors: [type=flink-native-kubernetes]
  main_containers: [flink-main-container, flink-job-manager, flink-task-manager]
  copy_labels: [app, component]

# GitHub's Actions Runner Controller: scale sets, and the runners from before them.
- selectors: [actions-ephemeral-runner, actions.github.com/scale-set-name, actions-runner]
  main_containers: [runner]
  copy_labels: [actions.github.com/scale-set-name, actions.github.com/organization, actions.github.com/repository]

# GitLab Runner. The container after the build is its helper, and the rest are services.
- selectors: [job.runner.gitlab.com/pod, manager.runner.gitlab.com/id-short, project.runner.gitlab.com/id]
  main_containers: [build]
  needs_first_other_container: true
  ends_at_first_failure: true
  copy_labels: [project.runner.gitlab.com/id]
  copy_annotations: [job.runner.gitlab.com/id, job.runner.gitlab.com/name]

# Metaflow.
- selectors: [app.kubernetes.io/name=metaflow-task, app.kubernetes.io/part-of=metaflow]
  copy_annotations: [metaflow/flow_name, metaflow/run_id, metaflow/step_name, metaflow/task_id, metaflow/attempt]

# Nextflow.
- selectors: [nextflow.io/app, nextflow.io/runName]
  copy_labels: [nextflow.io/runName, nextflow.io/sessionId, nextflow.io/processName, nextflow.io/taskName]

# Livy, on Spark's pods.
- selectors: [spark-app-tag]
  copy_labels: [spark-app-tag]

# Snakemake and Luigi label only the Job. Snakemake's ID is the Job's name.
- selectors: [batch.kubernetes.io/job-name, job-name]
  main_containers: [snakemake]
  copy_job_labels: [luigi_task_id]
