//! Recognising each scheduler's pods, their keys and their main containers.

use podherd::api::{ContainerRole, Task};
use serde_json::{Value, json};

use crate::stage::*;

fn labelled(labels: Value, containers: &[&str]) -> Value {
    let containers: Vec<_> = containers.iter().map(|name| (*name, running())).collect();
    pod("Running", &containers).set("/metadata/labels", labels)
}

fn mains(task: &Task) -> Vec<&str> {
    task.containers
        .iter()
        .filter(|container| container.role() == ContainerRole::Main)
        .map(|container| &*container.name)
        .collect()
}

#[track_caller]
fn assert_seen_as(config: &str, pod: Value, profile: &str, key: &str, main: &[&str]) {
    let task = Stage::new(config).show(pod).task();
    assert_eq!((&*task.profile, &*task.key, &*mains(&task)), (profile, key, main));
}

#[test]
fn each_built_in_profile_finds_its_key_and_main_container() {
    let worker = trace("airflow-istio-worker")[0]["object"].clone().set("/metadata/uid", json!("uid-1"));
    assert_seen_as(
        "",
        worker,
        "airflow-executor",
        "daily_sales/load_orders/scheduled__2026-12-24T00:00:00+00:00/1/-1",
        &["base"],
    );
    let operator = json!({"kubernetes_pod_operator": "True", "dag_id": "d", "task_id": "t", "run_id": "r", "try_number": "2", "map_index": "7"});
    assert_seen_as(
        "",
        labelled(operator, &["airflow-xcom-sidecar", "base"]),
        "airflow-pod-operator",
        "d/t/r/2/7",
        &["base"],
    );

    let (driver, executor) = ("spark-kubernetes-driver", "spark-kubernetes-executor");
    let spark = |role: &str| json!({"spark-role": role, "spark-app-selector": "spark-1"});
    assert_seen_as(
        "",
        labelled(spark("driver").with(json!({"kyuubi-unique-tag": "b1"})), &["logs", driver]),
        "kyuubi",
        "b1",
        &[driver],
    );
    assert_seen_as("", labelled(spark("driver"), &["logs", driver]), "spark", "spark-1", &[driver]);
    let tagged_executor = spark("executor").with(json!({"spark-exec-id": "3", "kyuubi-unique-tag": "b1"}));
    assert_seen_as("", labelled(tagged_executor, &[executor, "logs"]), "spark", "spark-1/3", &[executor]);

    assert_seen_as(
        "",
        labelled(json!({"v3.job.titus.netflix.com/task-id": "t1"}), &["logs", "main"]),
        "titus",
        "t1",
        &["main"],
    );
    let flyte = labelled(json!({"execution-id": "e", "node-id": "n0"}), &["a", "b"]);
    assert_seen_as("", flyte.clone(), "flyte", "job", &["a", "b"]);
    assert_seen_as("", flyte.annotated("primary_container_name", "b"), "flyte", "job", &["b"]);
    assert_seen_as(
        "",
        labelled(json!({"flyte.org/managed": "true", "run": "r", "action": "a", "attempt": "1"}), &["a"]),
        "flyte",
        "r/a/1",
        &["a"],
    );

    let job = labelled(
        json!({"batch.kubernetes.io/job-name": "j", "batch.kubernetes.io/controller-uid": "u"}),
        &["istio-proxy", "a"],
    );
    assert_seen_as("", job.clone(), "job", "u", &["a"]);
    assert_seen_as("", job.annotated("batch.kubernetes.io/job-completion-index", "4"), "job", "u/4", &["a"]);
}

#[test]
fn argo_has_one_main_container_except_in_a_container_set() {
    let argo = |template: &str| {
        labelled(json!({"workflows.argoproj.io/workflow": "w"}), &["wait", "main", "other"])
            .annotated("workflows.argoproj.io/node-id", "w-1")
            .set("/spec/containers/0/env", json!([{"name": "ARGO_TEMPLATE", "value": template}]))
    };
    assert_seen_as("", argo(r#"{"container":{},"sidecars":[]}"#), "argo", "w-1", &["main"]);
    assert_seen_as("", argo(r#"{"containerSet":{}}"#), "argo", "w-1", &["main", "other"]);
}

#[test]
fn annotations_choose_main_containers_and_a_mistake_makes_all_main() {
    let all = ["a", "b", "istio-proxy"];
    let annotated = |key: &str, value| labelled(json!({}), &all).annotated(&format!("podherd.dev/{key}"), value);
    assert_seen_as("", annotated("main-container", " istio-proxy, b"), "generic", "job", &["b", "istio-proxy"]);
    assert_seen_as("", annotated("main-container", "a,typo"), "generic", "job", &all);
    assert_seen_as("", annotated("sidecars", "a"), "generic", "job", &["b"]);
    assert_seen_as("", annotated("sidecars", "a,b"), "generic", "job", &all);
}

#[test]
fn the_config_adds_profiles_in_front_and_changes_built_in_ones() {
    let config = "profiles:
      - {name: nightly, selectors: [team=ads], keys: ['{namespace}:{annotation:run|none}'], main_containers: [b]}
      - {name: titus, state_from: pod}";
    let titus = json!({"v3.job.titus.netflix.com/task-id": "t1"});
    assert_seen_as(
        config,
        labelled(titus.clone().with(json!({"team": "ads"})), &["a", "b"]).annotated("run", "9"),
        "nightly",
        "batch:9",
        &["b"],
    );
    assert_seen_as(config, labelled(titus, &["main", "istio-proxy"]), "titus", "t1", &["main", "istio-proxy"]);

    let web = labelled(json!({}), &["web"]).set("/spec/restartPolicy", json!("Always"));
    assert_eq!(Stage::new(config).show(web).engine.tracker().tasks().count(), 0);
}

#[test]
fn a_spark_driver_gets_its_ui_url_from_its_service() {
    let driver =
        labelled(json!({"spark-role": "driver", "spark-app-selector": "spark-1"}), &["spark-kubernetes-driver"]);
    let service = json!({
        "kind": "Service", "metadata": {"namespace": "batch", "name": "etl-driver-svc", "uid": "s", "labels": {"spark-app-selector": "spark-1"}},
        "spec": {"selector": {"spark-role": "driver", "spark-app-selector": "spark-1"}, "ports": [{"name": "driver-rpc-port", "port": 7078}, {"name": "spark-ui", "port": 4041}]},
    });
    let attributes = |config| {
        Stage::new(config)
            .show(driver.clone())
            .show(service.clone())
            .delete(service.clone())
            .delete(driver.clone())
            .task()
            .attributes
    };
    assert_eq!(
        [&attributes("")["spark.app_id"], &attributes("")["spark.ui_url"]],
        ["spark-1", "http://etl-driver-svc.batch.svc:4041"]
    );
    let config =
        "profiles: [{name: spark, attributes: {spark.ui_url: 'https://{cluster}.example/{label:spark-app-selector}'}}]";
    assert_eq!(attributes(config)["spark.ui_url"], "https://east.example/spark-1");
}

#[test]
fn titus_tasks_carry_their_agent_and_network() {
    let pod = labelled(json!({"v3.job.titus.netflix.com/task-id": "t1"}), &["main"]).annotated("EniId", "eni-1");
    let task = Stage::new("").show(node("True").annotated("node.titus.netflix.com/asg", "asg-1")).show(pod).task();
    assert_eq!(
        task.attributes,
        [("EniId".into(), "eni-1".into()), ("node.titus.netflix.com/asg".into(), "asg-1".into())].into()
    );
}

#[test]
fn without_the_profiles_container_the_schedulers_convention_decides_and_then_the_catalog() {
    let operator = json!({"kubernetes_pod_operator": "True"});
    assert_seen_as("", labelled(operator, &["a", "b", "istio-proxy"]), "airflow-pod-operator", "job", &["a", "b"]);

    let driver = json!({"spark-role": "driver", "spark-app-selector": "s"});
    assert_seen_as("", labelled(driver.clone(), &["linkerd-proxy", "app", "logs"]), "spark", "s", &["app"]);
    let in_argo = labelled(driver.clone().with(json!({"workflows.argoproj.io/workflow": "w"})), &["wait", "main"]);
    assert_seen_as("", in_argo, "spark", "s", &["wait", "main"]);
    // Spark moves its container to the end of the pod template's.
    let templated = labelled(driver.with(json!({"kyuubi-unique-tag": "k"})), &["logs", "app", "injected"])
        .set("/spec/containers/1/env", json!([{"name": "SPARK_DRIVER_BIND_ADDRESS"}]));
    assert_seen_as("", templated, "kyuubi", "k", &["app"]);

    let config = "profiles: [{name: generic, main_containers: [a, absent]}]";
    assert_seen_as(config, labelled(json!({}), &["a", "b", "istio-proxy"]), "generic", "job", &["a", "b"]);
}

#[test]
fn other_schedulers_pods_keep_their_profile_and_key_and_gain_main_containers_and_run_ids() {
    let job = json!({"batch.kubernetes.io/job-name": "j", "batch.kubernetes.io/controller-uid": "u"});
    for (label, containers, main) in [
        ("dagster/run-id", &["renew", "dagster"][..], &["dagster"][..]),
        ("dagster/run-id", &["istio-proxy", "renamed", "renew"], &["renamed"]),
        ("prefect.io/flow-run-id", &["prefect-job", "logs"], &["prefect-job"]),
        ("tekton.dev/taskRun", &["step-a", "step-b", "sidecar-db"], &["step-a", "step-b"]),
        ("training.kubeflow.org/job-name", &["board", "pytorch"], &["pytorch"]),
        ("jobset.sigs.k8s.io/jobset-name", &["node", "worker"], &["node", "worker"]),
        ("jobset.sigs.k8s.io/jobset-name", &["a", "b"], &["a", "b"]),
        ("ray.io/cluster", &["worker", "autoscaler"], &["worker"]),
    ] {
        let pod = labelled(json!({label: "run-7"}), containers);
        assert_seen_as("", pod.clone(), "generic", "job", main);
        assert_seen_as("", pod.clone().labelled(job.clone()), "job", "u", main);
        assert_eq!(cold(pod).task().attributes, [(label.into(), "run-7".into())].into());
    }
    let trainer = labelled(json!({"jobset.sigs.k8s.io/replicatedjob-name": "node"}), &["node", "logs"]);
    assert_seen_as("", trainer, "generic", "job", &["node"]);
    let flink = labelled(json!({"type": "flink-native-kubernetes", "app": "f1"}), &["logs", "flink-main-container"]);
    assert_seen_as("", flink.clone(), "generic", "job", &["flink-main-container"]);
    assert_eq!(cold(flink).task().attributes["app"], "f1");
}

#[test]
fn injected_sidecars_are_never_main_but_their_images_can_be_the_work() {
    let with_image = |image: &str| labelled(json!({}), &["a", "b"]).set("/spec/containers/1/image", json!(image));
    for name in ["gke-gcsfuse-sidecar", "otc-container", "opentelemetry-auto-instrumentation", "linkerd-debug"] {
        assert_seen_as("", labelled(json!({}), &[name, "a"]), "generic", "job", &["a"]);
    }
    for image in ["gcr.io/cloudsql-docker/gce-proxy:1.37", "public.ecr.aws/appmesh/aws-appmesh-envoy:v1"] {
        assert_seen_as("", with_image(image), "generic", "job", &["a"]);
    }
    assert_seen_as("", with_image("otel/opentelemetry-collector:1"), "generic", "job", &["a", "b"]);
}
