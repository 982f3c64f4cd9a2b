//! What a caller presents.

use std::sync::Arc;

use jiff::Timestamp;
use tonic::Request;
use x509_parser::{parse_x509_certificate, x509::AttributeTypeAndValue};

use super::unauthenticated;
use crate::{cluster::User, error::Result};

/// Not `Debug`, so that a token can't reach a log.
pub enum Credentials {
    Token(String),
    /// TLS has verified it.
    Certificate {
        user: Arc<User>,
        expires: Timestamp,
    },
}

impl Credentials {
    /// A token wins over a certificate, which may be that of a proxy in between.
    pub fn of<T>(request: &Request<T>) -> Result<Self> {
        if let Some(header) = request.metadata().get("authorization") {
            let parts = header.to_str().ok().and_then(|text| text.trim().split_once(' '));
            let (_, token) = parts
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .ok_or_else(|| unauthenticated("the authorization header must be \"Bearer TOKEN\""))?;
            return Ok(Self::Token(token.trim().into()));
        }
        let chain = request.peer_certs();
        let leaf = chain.as_deref().and_then(|chain| chain.first());
        let leaf = leaf.ok_or_else(|| {
            unauthenticated("send a Kubernetes token as \"authorization: Bearer TOKEN\", or a client certificate")
        })?;
        Self::of_certificate(leaf).ok_or_else(|| unauthenticated("the client certificate has no common name"))
    }

    /// As in Kubernetes, the common name is the user and the organizations are the groups.
    fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let text = |attribute: &AttributeTypeAndValue<'_>| {
            attribute.as_str().ok().filter(|it| !it.is_empty()).map(String::from)
        };
        let groups = certificate.subject().iter_organization().filter_map(text).chain(["system:authenticated".into()]);
        let name = certificate.subject().iter_common_name().last().and_then(text)?;
        Some(Self::Certificate {
            user: User { name, groups: groups.collect(), ..User::default() }.into(),
            expires: Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
        })
    }
}
