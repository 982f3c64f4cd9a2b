//! Recognises tasks that run until someone stops them, so that waiting for them is in vain.

use crate::model::Pod;

/// For any pod that podherd would not recognise.
pub const NEVER_ENDS: &str = "podherd.dev/never-ends";
pub const SPARK_APP_NAME: &str = "spark-app-name";

/// What the pod is, if it does not end by itself.
pub fn describe(pod: &Pod) -> Option<String> {
    let label = |key| pod.meta.labels.get(key);
    let is_streaming = |name: &str| name.to_ascii_lowercase().contains("streaming");
    if label(NEVER_ENDS) == Some("true") {
        Some(format!("it is labelled {NEVER_ENDS}, so it never ends by itself"))
    } else if label("type") == Some("flink-native-kubernetes") {
        Some("it is part of a Flink cluster, which as a rule never ends by itself".into())
    } else if label("ray.io/cluster").is_some() {
        Some("it is part of a Ray cluster, which as a rule never ends by itself".into())
    } else if label("spark-role").is_some() && label(SPARK_APP_NAME).is_some_and(is_streaming) {
        Some("by its name it is part of a Spark streaming application, which never ends by itself".into())
    } else {
        None
    }
}
