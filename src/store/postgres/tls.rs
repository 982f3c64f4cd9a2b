//! TLS that trusts only the authority in `sslrootcert`, as libpq does.
//!
//! sqlx adds the system's authorities to that file's, and takes neither a verifier nor a stream from its caller. So it
//! connects in the clear to a Unix socket that only this process may use, and a relay makes the TLS connection.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixListener, UnixStream},
    sync::watch,
    time::{Duration, sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::task::AbortOnDropHandle;

/// The protocol's `SSLRequest`: its length, and its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// sqlx makes a socket's name from a port's number.
const SOCKET_PORT: u16 = 5432;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct TlsFiles {
    pub roots: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl TlsFiles {
    pub fn check(&self) -> Result<(), String> {
        if self.certificate.is_some() != self.key.is_some() {
            return Err("the store's URL must have both sslcert and sslkey, or neither".into());
        }
        for (parameter, path) in [("sslrootcert", &self.roots), ("sslcert", &self.certificate), ("sslkey", &self.key)] {
            let Some(path) = path else { continue };
            if path.to_string_lossy().contains("-----BEGIN") {
                return Err(format!("the store's {parameter} must be a file's path, not its contents"));
            }
            File::open(path)
                .map_err(|error| format!("cannot read the store's {parameter} {}: {error}", path.display()))?;
        }
        Ok(())
    }
}

/// A server whose certificate must be signed by one of `roots`.
#[derive(Clone)]
pub struct VerifiedServer {
    pub host: String,
    pub port: u16,
    pub checks_name: bool,
    pub roots: PathBuf,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl VerifiedServer {
    /// An error that waiting can't mend has the kind `InvalidData`, as those of rustls do.
    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::new(self.client_config()?));
        let name = ServerName::try_from(self.host.clone()).map_err(invalid)?;
        let mut stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&SSL_REQUEST).await?;
        match stream.read_u8().await? {
            b'S' => connector.connect(name, stream).await,
            b'N' => Err(invalid("the server has no TLS, so it cannot be checked against sslrootcert")),
            _ => Err(io::Error::other("the server refused the connection")),
        }
    }

    fn client_config(&self) -> io::Result<ClientConfig> {
        #[expect(deprecated, reason = "ring is the only provider that podherd builds with")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(read_certificates(&self.roots)?);
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let verifier = verifier.map_err(|error| invalid(format!("{}: {error}", self.roots.display())))?;
        let verifier: Arc<dyn ServerCertVerifier> =
            if self.checks_name { verifier } else { Arc::new(AnyName(verifier)) };

        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(invalid)?.dangerous().with_custom_certificate_verifier(verifier);
        let Some((certificate, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| invalid(format!("{}: {error}", key.display())))?;
        builder.with_client_auth_cert(read_certificates(certificate)?, key).map_err(invalid)
    }
}

fn read_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    certificates.map_err(|error| invalid(format!("{}: {error}", path.display())))
}

fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}

pub struct Relay {
    directory: PathBuf,
    server: watch::Sender<VerifiedServer>,
    _on_disk: Option<TempDir>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    pub fn start(server: VerifiedServer) -> io::Result<Self> {
        // Linux has sockets that are no files, so a container needs no writable directory.
        let on_disk = if cfg!(target_os = "linux") { None } else { Some(TempDir::new()?) };
        let directory = match &on_disk {
            Some(directory) => directory.path().into(),
            None => PathBuf::from(format!("\0podherd-{:x}", fastrand::u64(..))),
        };
        let listener = UnixListener::bind(directory.join(format!(".s.PGSQL.{SOCKET_PORT}")))?;
        let (server, current) = watch::channel(server);
        let accepting = AbortOnDropHandle::new(tokio::spawn(accept(listener, current)));
        Ok(Self { directory, server, _on_disk: on_disk, _accepting: accepting })
    }

    /// Changes `options` so that their connections go through the relay to `server`.
    pub fn route(&self, server: VerifiedServer, options: PgConnectOptions) -> PgConnectOptions {
        self.server.send_replace(server);
        options.socket(&self.directory).port(SOCKET_PORT).ssl_mode(PgSslMode::Disable)
    }
}

async fn accept(listener: UnixListener, server: watch::Receiver<VerifiedServer>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // The process is out of file descriptors, for now.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        // No other process may borrow podherd's client certificate.
        if client.peer_cred().is_ok_and(|peer| peer.pid() == std::process::id().try_into().ok()) {
            tokio::spawn(carry(client, server.borrow().clone()));
        }
    }
}

async fn carry(mut client: UnixStream, server: VerifiedServer) -> io::Result<()> {
    let (mut from_client, mut to_client) = client.split();
    match timeout(CONNECT_TIMEOUT, server.connect()).await? {
        Ok(stream) => {
            let (mut from_server, mut to_server) = tokio::io::split(stream);
            // Either end closes both, so that a silent server keeps no connection open.
            tokio::select! {
                copied = tokio::io::copy(&mut from_client, &mut to_server) => copied?,
                copied = tokio::io::copy(&mut from_server, &mut to_client) => copied?,
            };
        }
        Err(error) => {
            to_client.write_all(&error_response(&error)).await?;
            // Closing before the client has read that could discard it.
            tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await?;
        }
    }
    Ok(())
}

/// The error as a server's `ErrorResponse`, which sqlx passes on.
fn error_response(error: &io::Error) -> Vec<u8> {
    // The SQLSTATEs for a failed authorization and a failed connection.
    let code = if error.kind() == io::ErrorKind::InvalidData { "28000" } else { "08001" };
    let fields = format!("SFATAL\0C{code}\0M{error}\0\0");
    let length = fields.len() as u32 + 4;
    [b"E", &length.to_be_bytes()[..], fields.as_bytes()].concat()
}

/// Checks who signed a certificate, and not whom it is for: `sslmode=verify-ca`.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // rustls checks the name last.
        match self.0.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
