//! What the user presents to podherd, and what to tell them where that is nothing.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{anyhow, bail, ensure};
use http::HeaderValue;
use parking_lot::Mutex;
use rustls::sign::CertifiedKey;

use super::dial::ServerAddress;
use crate::{
    cluster::{KubeContext, Login},
    input::read_credential,
};

const USE_A_TOKEN: &str = "pass a token, as in --token-file <(kubectl create token SERVICE_ACCOUNT -n NAMESPACE)";

pub struct UserCredentials {
    source: CredentialSource,
    /// `--insecure`.
    may_go_in_clear: bool,
}

enum CredentialSource {
    /// Nothing, or only `--cert-file`.
    None,
    TokenFile(TokenFile),
    Context(Arc<KubeContext>),
}

/// How a connection is secured.
#[derive(Clone, Copy)]
pub struct Security {
    pub has_tls: bool,
    pub is_loopback: bool,
    pub has_presented_certificate: bool,
}

/// What one call carries.
#[derive(Default)]
pub struct Proof {
    pub header: Option<HeaderValue>,
    /// What to say in place of the server's words, if it does not know the caller.
    pub advice: Option<String>,
    login: Option<Arc<Login>>,
}

impl UserCredentials {
    /// Credentials that flags name win over the context's.
    pub async fn choose(
        token_file: Option<&Path>,
        has_cert_file: bool,
        context: Option<&Arc<KubeContext>>,
        may_go_in_clear: bool,
    ) -> anyhow::Result<Self> {
        let source = match (token_file, context) {
            (Some(path), _) => {
                CredentialSource::TokenFile(TokenFile { path: path.into(), last: read_credential(path)?.into() })
            }
            (None, Some(context)) if !has_cert_file => {
                refuse_impersonation(context, &*context.login().await?)?;
                CredentialSource::Context(context.clone())
            }
            (None, _) => CredentialSource::None,
        };
        Ok(Self { source, may_go_in_clear })
    }

    /// Fails before any connection is made, where `--token-file` could not be used on it.
    pub fn check_address(&self, address: &ServerAddress) -> anyhow::Result<()> {
        let is_safe = address.uses_tls() || address.is_loopback() || self.may_go_in_clear;
        ensure!(
            is_safe || !matches!(self.source, CredentialSource::TokenFile(_)),
            "refusing to send a token to {address} without TLS; use --ca-file or https://, or pass --insecure"
        );
        Ok(())
    }

    /// The context's client certificate.
    pub async fn certificate(&self) -> anyhow::Result<Option<Arc<CertifiedKey>>> {
        let CredentialSource::Context(context) = &self.source else { return Ok(None) };
        Ok(context.login().await?.certificate().cloned())
    }

    pub async fn proof(&self, security: Security) -> anyhow::Result<Proof> {
        let is_private = security.has_tls || self.may_go_in_clear;
        match &self.source {
            CredentialSource::None => Ok(Proof::default()),
            CredentialSource::TokenFile(file) if is_private || security.is_loopback => {
                Ok(Proof { header: Some(file.header()?), ..Proof::default() })
            }
            CredentialSource::TokenFile(_) => Ok(Proof { advice: Some(NO_TLS.into()), ..Proof::default() }),
            CredentialSource::Context(context) => {
                let login = context.login().await?;
                refuse_impersonation(context, &login)?;
                let header = login.authorization().await?.filter(|header| header.as_bytes().starts_with(b"Bearer "));
                let advice =
                    advise(&context.name, header.is_some(), login.certificate().is_some(), is_private, security);
                Ok(Proof { header: header.filter(|_| is_private), advice, login: Some(login) })
            }
        }
    }

    /// Another token in place of one that was refused, if the context now gives one.
    pub async fn renewed(&self, refused: &Proof, security: Security) -> anyhow::Result<Option<Proof>> {
        let (CredentialSource::Context(context), Some(login), Some(_)) =
            (&self.source, &refused.login, &refused.header)
        else {
            return Ok(None);
        };
        context.renew(login).await?;
        Ok(Some(self.proof(security).await?).filter(|proof| proof.header != refused.header))
    }
}

const NO_TLS: &str =
    "this podherd wants a token but has no TLS, so yours was not sent; turn its TLS on, or pass --insecure";

/// Why podherd would not know a context's user.
fn advise(
    context: &str,
    has_token: bool,
    has_certificate: bool,
    is_private: bool,
    security: Security,
) -> Option<String> {
    Some(match (has_token, has_certificate) {
        (true, _) if !is_private => NO_TLS.into(),
        (true, _) => format!(
            "podherd does not accept the token of the context {context}; if it has not expired, podherd has \
             auth.audiences or serves another cluster: {USE_A_TOKEN}, with --audience for the former"
        ),
        (false, true) if security.has_presented_certificate => return None,
        (false, true) => format!(
            "the context {context} logs in with a client certificate, and this podherd accepts none from its CA; \
             {USE_A_TOKEN}, or have podherd trust that CA (tls.clientCaSecretName in the chart)"
        ),
        (false, false) => {
            format!("the context {context} has no token or client certificate to pass on to podherd; {USE_A_TOKEN}")
        }
    })
}

/// podherd would see the user's own token, and so give them more than the context is meant to have.
fn refuse_impersonation(context: &KubeContext, login: &Login) -> anyhow::Result<()> {
    let Some(other) = login.impersonates() else { return Ok(()) };
    bail!(
        "the context {} impersonates {other:?}, which can't be passed on to podherd; use a context that does not, or \
         {USE_A_TOKEN}",
        context.name
    )
}

/// Follows a token file as it rotates. Where it can't be read again, as with a pipe, the last token stays.
struct TokenFile {
    path: PathBuf,
    last: Mutex<String>,
}

impl TokenFile {
    fn header(&self) -> anyhow::Result<HeaderValue> {
        let (path, mut token) = (&self.path, self.last.lock());
        if let Some(newer) =
            path.is_file().then(|| read_credential(path).ok()).flatten().filter(|newer| !newer.is_empty())
        {
            *token = newer;
        }
        let header = HeaderValue::try_from(format!("Bearer {}", token.trim()));
        let mut header = header.map_err(|_| anyhow!("{} does not hold a token", path.display()))?;
        header.set_sensitive(true);
        Ok(header)
    }
}
