//! podherd puts its HTTP client together itself, so it could drop a kubeconfig's rarer settings unnoticed.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

async fn serve_with(edit: impl FnOnce(&mut Value, &mut Value)) -> (Podherd, tempfile::NamedTempFile) {
    let kubeconfig = Cluster::shared().await.edited_kubeconfig(edit);
    (Podherd::spawn(kubeconfig.path(), "", &["-n", "default"]).await, kubeconfig)
}

async fn complains(mut server: Podherd, about: &str) {
    server.logged(|line| line["level"] == "ERROR" && line["error"].as_str().unwrap().contains(about)).await;
}

#[tokio::test]
async fn an_exec_plugin_gives_the_token() {
    let (server, _kubeconfig) = serve_with(|_, user| {
        let version = "client.authentication.k8s.io/v1";
        let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": user["token"]}});
        let exec =
            json!({"apiVersion": version, "command": "echo", "args": [answer.to_string()], "interactiveMode": "Never"});
        *user = json!({"exec": exec});
    })
    .await;
    server.ready().await;
}

#[tokio::test]
async fn an_impersonated_user_has_only_its_own_rights() {
    let (server, _kubeconfig) = serve_with(|_, user| user["as"] = "stranger".into()).await;
    complains(server, "User \"stranger\" cannot list").await;
}

#[tokio::test]
async fn the_certificate_must_have_the_tls_server_name() {
    let (server, _kubeconfig) = serve_with(|cluster, _| cluster["tls-server-name"] = "localhost".into()).await;
    server.ready().await;
    let (server, _kubeconfig) = serve_with(|cluster, _| cluster["tls-server-name"] = "other.invalid".into()).await;
    complains(server, "other.invalid").await;
}

/// An HTTP proxy that connects everyone to `real`, whatever they ask for.
pub async fn http_proxy_to(real: String) -> std::net::SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(&real).await.unwrap();
            tokio::spawn(async move {
                let (mut client, mut request) = (BufReader::new(client), String::new());
                while !request.ends_with("\r\n\r\n") && client.read_line(&mut request).await? > 0 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    address
}

#[tokio::test]
async fn a_proxy_is_used() {
    let real = Cluster::shared().await.address();
    let (proxy, closed) = (http_proxy_to(real.clone()).await, Proxy::to(real).await);
    closed.set(Link::Cut);
    let (server, _kubeconfig) = serve_with(|cluster, _| {
        cluster["server"] = format!("https://{}", closed.address).into();
        cluster["proxy-url"] = format!("http://{proxy}").into();
    })
    .await;
    server.ready().await;
}
