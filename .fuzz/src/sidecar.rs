//! Image tags, flags, env and annotations. Their parsers are private to podherd, so they are compiled in here.

#![allow(dead_code)]

#[path = "../../src/sidecar/plan/endpoint.rs"]
mod endpoint;
#[path = "../../src/sidecar/plan/istio.rs"]
mod istio;

use podherd::model::Pod;
use serde_json::json;

/// Puts the text in each place where a pod can say something about a sidecar.
pub fn locate(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    istio::too_old(&text);

    let mut pod = Pod::default();
    pod.meta.annotations = [(endpoint::QUIT_PORTS, &*text)].into_iter().collect();
    let _ = endpoint::annotated_port(&pod, "proxy");

    let container = json!({"name": "proxy", "args": [text], "env": [{"name": "CONFIG", "value": text}]});
    let manifest = serde_json::from_value(json!({"spec": {"containers": [container]}})).unwrap();
    let sources = [["flag:port", "env:CONFIG#port"], ["flag:path", "env:CONFIG#path"]];
    let endpoint = json!({"port": 1, "port_from": sources[0], "path_from": sources[1]});
    let endpoint: endpoint::Endpoint = serde_json::from_value(endpoint).unwrap();
    let Ok(address) = endpoint.locate(&manifest, "proxy", None) else { return false };
    // It goes into a request line.
    assert!(address.path.as_str().bytes().all(|byte| byte.is_ascii_graphic()));
    true
}
