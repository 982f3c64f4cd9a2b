//! The database's URL. It can hold a password, so nothing here ever shows it.

use std::{env, fmt, path::PathBuf};

use parking_lot::Mutex;
use serde::Deserialize;
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};
use url::Url;

use super::tls::{Relay, TlsFiles, VerifiedServer};

/// Any other would be ignored, and logged with its value.
const PARAMETERS: [&str; 11] = [
    "application_name",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "user",
];

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct DatabaseUrl {
    options: Box<PgConnectOptions>,
    files: TlsFiles,
}

#[derive(Clone, Debug)]
pub enum UrlSource {
    Given(DatabaseUrl),
    /// Read again for each new connection, so that the password can rotate.
    File(PathBuf),
}

impl TryFrom<String> for DatabaseUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const FORM: &str = "it must be such as postgres://USER:PASSWORD@HOST:5432/DATABASE, \
                            with characters such as @, /, ? and # in the password percent-encoded";
        let url = Url::parse(text.trim()).map_err(|error| format!("the store's URL is not valid ({error}); {FORM}"))?;
        // After an unescaped character, a part of the password would pass for the host or the database, and be shown.
        let is_cut_short =
            url.path().contains('@') || url.fragment().is_some() || url.query_pairs().any(|(key, _)| key.contains('@'));
        if !matches!(url.scheme(), "postgres" | "postgresql") || url.cannot_be_a_base() || is_cut_short {
            return Err(format!("the store's URL is not valid; {FORM}"));
        }
        if url.query_pairs().any(|(key, _)| !PARAMETERS.contains(&&*key)) {
            return Err(format!("the store's URL has a parameter that is not one of {}", PARAMETERS.join(", ")));
        }
        // Such as after `&` in place of `?`. Errors quote those parts.
        let has_password = |part: &str| part.to_lowercase().contains("password=");
        let mut others = url.query_pairs().filter(|(key, _)| key != "password");
        if url.host_str().is_some_and(has_password)
            || has_password(url.path())
            || others.any(|(_, value)| has_password(&value))
        {
            return Err(
                "the store's URL has a password inside another part; ? begins the parameters, and & separates them"
                    .into(),
            );
        }
        let mut options =
            PgConnectOptions::from_url(&url).map_err(|error| format!("the store's URL is not valid: {error}"))?;
        if options.get_application_name().is_none() {
            options = options.application_name("podherd");
        }
        // A pooler in transaction mode keeps neither prepared statements nor this setting.
        let options = options.statement_cache_capacity(0).extra_float_digits(None).disable_statement_logging();
        let path = |parameter: &str, variable| {
            let given = url.query_pairs().filter(|(key, _)| key == parameter).last();
            let text = given.map(|(_, value)| value.into_owned()).or_else(|| env::var(variable).ok());
            text.filter(|text| !text.is_empty()).map(PathBuf::from)
        };
        let needs_tls =
            matches!(options.get_ssl_mode(), PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull);
        let default_roots =
            || Some(env::home_dir()?.join(".postgresql/root.crt")).filter(|path| needs_tls && path.exists());
        let mut files = TlsFiles {
            roots: path("sslrootcert", "PGSSLROOTCERT").or_else(default_roots),
            certificate: path("sslcert", "PGSSLCERT"),
            key: path("sslkey", "PGSSLKEY"),
        };
        let mut options = Box::new(options);
        if files.roots.take_if(|roots| roots.as_os_str() == "system").is_some() {
            // Anyone can get some certificate from the system's authorities, so the name has to be checked too.
            *options = options.ssl_mode(PgSslMode::VerifyFull).ssl_root_cert_from_pem(Vec::new());
        }
        if files.roots.is_none() && matches!(options.get_ssl_mode(), PgSslMode::VerifyCa) {
            return Err("the store's URL has sslmode=verify-ca, which needs the authority's file as sslrootcert".into());
        }
        Ok(Self { options, files })
    }
}

impl DatabaseUrl {
    /// The server and how to check it, where the URL names the authority that must have signed its certificate.
    fn verified_server(&self) -> Option<VerifiedServer> {
        let options = &self.options;
        let is_local = options.get_socket().is_some() || options.get_host().starts_with('/');
        if is_local || matches!(options.get_ssl_mode(), PgSslMode::Disable) {
            return None;
        }
        Some(VerifiedServer {
            host: options.get_host().trim_matches(['[', ']']).into(),
            port: options.get_port(),
            checks_name: matches!(options.get_ssl_mode(), PgSslMode::VerifyFull),
            roots: self.files.roots.clone()?,
            identity: self.files.certificate.clone().zip(self.files.key.clone()),
        })
    }
}

/// Such as `db.example:5432/podherd`.
impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let database = self.options.get_database().unwrap_or(self.options.get_username());
        write!(f, "{}:{}/{database}", self.options.get_host(), self.options.get_port())
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl UrlSource {
    /// Also checks that the files which the URL names are there.
    pub fn read(&self) -> Result<DatabaseUrl, String> {
        let url = match self {
            Self::Given(url) => url.clone(),
            Self::File(path) => {
                let text = crate::input::read_text(path, 1).map_err(|error| format!("{error:#}"));
                let url = text.and_then(DatabaseUrl::try_from);
                url.map_err(|problem| format!("store.url_file {}: {problem}", path.display()))?
            }
        };
        if !matches!(url.options.get_ssl_mode(), PgSslMode::Disable) {
            url.files.check()?;
        }
        Ok(url)
    }
}

/// Says where and how the next connection is made.
pub struct Connector {
    source: UrlSource,
    /// Started when a URL first needs it.
    relay: Mutex<Option<Relay>>,
}

impl Connector {
    pub fn new(source: UrlSource) -> Self {
        Self { source, relay: Mutex::default() }
    }

    pub fn options(&self) -> Result<PgConnectOptions, String> {
        let url = self.source.read()?;
        let Some(server) = url.verified_server() else { return Ok(*url.options) };
        let mut slot = self.relay.lock();
        let relay = match slot.take() {
            Some(relay) => relay,
            None => Relay::start(server.clone()).map_err(|error| format!("cannot open a socket for TLS: {error}"))?,
        };
        Ok(slot.insert(relay).route(server, *url.options))
    }
}
