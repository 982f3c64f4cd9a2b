//! Which server the flags and the environment mean.

const DEFAULT_SERVER: &str = "127.0.0.1:50051";

#[derive(Default)]
pub struct Given {
    pub server: Option<String>,
    pub service: Option<String>,
    /// `--context` or `--kubeconfig`.
    pub names_context: bool,
    pub server_variable: Option<String>,
    pub service_variable: Option<String>,
    pub is_plugin: bool,
}

#[derive(Debug, PartialEq)]
pub struct Route {
    pub destination: Destination,
    /// The kubeconfig gives the credentials and the default namespace.
    pub uses_context: bool,
}

#[derive(Debug, PartialEq)]
pub enum Destination {
    Address(String),
    /// In the context's cluster, with the name that the user gave it here.
    Service(Option<String>),
}

/// Flags win over variables. So a context's token never goes to a `PODHERD_SERVER` that was set for another cluster.
pub fn choose(given: Given) -> Route {
    let address = |address, uses_context| Route { destination: Destination::Address(address), uses_context };
    if let Some(server) = given.server {
        return address(server, given.names_context);
    }
    let has_flag = given.names_context || given.service.is_some();
    let service = given.service.or(given.service_variable);
    match given.server_variable {
        Some(server) if !has_flag => address(server, false),
        _ if has_flag || service.is_some() || given.is_plugin => {
            Route { destination: Destination::Service(service), uses_context: true }
        }
        _ => address(DEFAULT_SERVER.into(), false),
    }
}

#[cfg(test)]
mod tests {
    use super::{Destination::*, *};

    #[test]
    fn flags_win_over_variables_and_only_a_flag_sends_a_contexts_token_to_an_address() {
        let some = |text: &str| Some(text.to_owned());
        let variables = || Given { server_variable: some("a:1"), service_variable: some("ops"), ..Given::default() };
        for (given, destination, uses_context) in [
            (Given::default(), Address(DEFAULT_SERVER.into()), false),
            (Given { is_plugin: true, ..Given::default() }, Service(None), true),
            (Given { names_context: true, ..Given::default() }, Service(None), true),
            (Given { service_variable: some("ops"), ..Given::default() }, Service(some("ops")), true),
            (variables(), Address("a:1".into()), false),
            (Given { is_plugin: true, ..variables() }, Address("a:1".into()), false),
            (Given { names_context: true, ..variables() }, Service(some("ops")), true),
            (Given { service: some("own"), ..variables() }, Service(some("own")), true),
            (Given { server: some("b:2"), is_plugin: true, ..variables() }, Address("b:2".into()), false),
            (Given { server: some("b:2"), names_context: true, ..variables() }, Address("b:2".into()), true),
        ] {
            assert_eq!(choose(given), Route { destination, uses_context });
        }
    }
}
