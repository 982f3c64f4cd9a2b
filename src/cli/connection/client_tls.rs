//! The client's side of TLS, and what to tell the user when it does not fit the server's.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, ensure};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, RootCertStore, SignatureScheme,
    client::ResolvesClientCert,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::CertifiedKey,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::input::read_credential;

#[derive(clap::Args)]
pub struct TlsFlags {
    /// Use TLS, and trust this CA
    #[arg(long, value_name = "FILE", env = "PODHERD_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// Use TLS, and present this client certificate
    #[arg(long, value_name = "FILE", env = "PODHERD_CERT_FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", env = "PODHERD_KEY_FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// The name in the server's certificate, if not the address's, as through a port-forward
    #[arg(long, value_name = "NAME", env = "PODHERD_TLS_SERVER_NAME")]
    tls_server_name: Option<String>,
}

/// The flags, with their files read.
pub struct TlsOptions {
    pub authority: Option<Authority>,
    certificate: Option<Arc<CertifiedKey>>,
    server_name: Option<String>,
}

/// The CAs to trust.
#[derive(Clone)]
pub struct Authority {
    roots: Arc<RootCertStore>,
    /// Where they are from, for messages.
    pub source: String,
}

/// TLS for the connections to one server.
#[derive(Clone)]
pub struct ClientTls {
    connector: TlsConnector,
    name: ServerName<'static>,
    source: String,
    offer: Arc<Offer>,
}

/// The client certificate, and what became of it.
#[derive(Debug)]
struct Offer {
    certificate: Option<Arc<CertifiedKey>>,
    /// It is the kubeconfig's. A server that does not name its CA would only hang up at it.
    only_if_accepted: bool,
    /// Set once the server has asked for one.
    was_presented: OnceLock<bool>,
}

impl TlsFlags {
    pub fn read(&self) -> anyhow::Result<TlsOptions> {
        let authority =
            |path: &PathBuf| Authority::from_pem(read_credential(path)?.as_bytes(), path.display().to_string());
        let certificate = |(certificate, key): (&PathBuf, &PathBuf)| {
            let chain = certificates(read_credential(certificate)?.as_bytes());
            ensure!(!chain.is_empty(), "--cert-file has no certificate in PEM form");
            // The parser's own error can quote the file.
            let key = PrivateKeyDer::from_pem_slice(read_credential(key)?.as_bytes()).ok();
            let key = key.context("--key-file has no private key in PEM form")?;
            CertifiedKey::from_der(chain, key, &provider()).map(Arc::new).context("--key-file does not fit --cert-file")
        };
        Ok(TlsOptions {
            authority: self.ca_file.as_ref().map(authority).transpose()?,
            certificate: self.cert_file.as_ref().zip(self.key_file.as_ref()).map(certificate).transpose()?,
            server_name: self.tls_server_name.clone(),
        })
    }
}

impl TlsOptions {
    pub fn is_asked_for(&self) -> bool {
        self.authority.is_some() || self.certificate.is_some() || self.server_name.is_some()
    }

    pub fn has_certificate(&self) -> bool {
        self.certificate.is_some()
    }

    /// The flags win over `host` and over `own`, the kubeconfig's certificate.
    pub fn for_server(
        &self,
        host: &str,
        authority: Authority,
        own: Option<Arc<CertifiedKey>>,
    ) -> anyhow::Result<ClientTls> {
        let (certificate, only_if_accepted) = (self.certificate.clone().or(own), self.certificate.is_none());
        let offer = Arc::new(Offer { certificate, only_if_accepted, was_presented: OnceLock::new() });
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is not a server's name"))?;
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(authority.roots)
            .with_client_cert_resolver(offer.clone());
        config.alpn_protocols = vec![b"h2".into()];
        Ok(ClientTls { connector: Arc::new(config).into(), name, source: authority.source, offer })
    }
}

impl Authority {
    pub fn from_pem(pem: &[u8], source: String) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(pem));
        ensure!(!roots.is_empty(), "{source} has no CA certificate in PEM form");
        Ok(Self { roots: roots.into(), source })
    }

    pub fn of_system() -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self { roots: roots.into(), source: "the system's store".into() }
    }
}

impl ClientTls {
    pub async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<TlsStream<S>> {
        self.connector.connect(self.name.clone(), stream).await
    }

    pub fn describe(&self) -> String {
        format!("TLS, verified as {} by the CA in {}", self.name.to_str(), self.source)
    }

    /// Which flag would mend a connection that failed with `error`, if one would.
    pub fn advice(&self, error: &anyhow::Error) -> Option<String> {
        use CertificateError::*;

        let cause = error.chain().find_map(|cause| cause.downcast_ref().and_then(tls_error));
        Some(match (cause, self.offer.was_presented.get()) {
            // A CA of the same name with another key shows as a bad signature.
            (Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)), _) => {
                format!("no CA in {} signed its certificate; pass --ca-file with the one that did", self.source)
            }
            (
                Some(rustls::Error::InvalidCertificate(problem @ (NotValidForName | NotValidForNameContext { .. }))),
                _,
            ) => {
                format!("{problem}; pass --tls-server-name with a name that it has")
            }
            (Some(rustls::Error::InvalidCertificate(problem)), _) => format!("its certificate is not valid: {problem}"),
            (Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)), _) => {
                "it does not speak gRPC; is --server podherd's address?".into()
            }
            // In TLS 1.3 the refusal comes after the handshake, and its alert is often lost in a reset.
            (_, Some(false)) => {
                "it asked for a client certificate, and hung up without one; pass --cert-file and --key-file".into()
            }
            (_, Some(true)) => "it hung up at the client certificate; pass a --cert-file that has not expired, and \
                that the CA in its tls.client_ca_file signed"
                .into(),
            (_, None) => return None,
        })
    }

    pub fn has_presented_certificate(&self) -> bool {
        self.offer.was_presented.get() == Some(&true)
    }
}

impl ResolvesClientCert for Offer {
    fn resolve(&self, accepted_issuers: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let is_accepted = |der: &CertificateDer<'_>| {
            x509_parser::parse_x509_certificate(der)
                .is_ok_and(|(_, it)| accepted_issuers.contains(&it.issuer().as_raw()))
        };
        let presented = self.certificate.clone().filter(|it| !self.only_if_accepted || it.cert.iter().any(is_accepted));
        self.was_presented.get_or_init(|| presented.is_some());
        presented
    }

    fn has_certs(&self) -> bool {
        self.certificate.is_some()
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().unwrap_or_default()
}

fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring is the only provider that podherd builds with")]
    Arc::new(rustls::crypto::ring::default_provider())
}
