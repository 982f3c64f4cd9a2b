# The conventions of schedulers, from their source. docs/profiles.md lists them.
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

# Tekton. It stops sidecars by swapping their image, so they end with any code.
- selectors: [tekton.dev/taskRun]
  main_containers: ["step-*"]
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

# Ray: heads, workers and a RayJob's submitter.
- selectors: [ray.io/cluster, ray.io/node-type, ray.io/originated-from-crd]
  else_first_container: true
  copy_labels: [ray.io/cluster, ray.io/group, ray.io/node-type, ray.io/originated-from-cr-name]

# Flink's native deployment, whose label `app` is the cluster's ID.
- selectors: [type=flink-native-kubernetes]
  main_containers: [flink-main-container, flink-job-manager, flink-task-manager]
  copy_labels: [app, component]
