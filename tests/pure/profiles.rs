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
    assert_seen_as("", labelled(json!({"kubernetes_pod_operator": "True"}), &all), "airflow-pod-operator", "job", &all);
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
    assert_eq!(Stage::new(config).show(web).tracker.tasks().count(), 0);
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
