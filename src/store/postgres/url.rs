//! The database's URL. It can hold a password, so nothing here ever shows it.

use std::{fmt, path::PathBuf};

use serde::Deserialize;
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
use url::Url;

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
pub struct DatabaseUrl(Box<PgConnectOptions>);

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
        Ok(Self(Box::new(options)))
    }
}

impl DatabaseUrl {
    pub(super) fn options(&self) -> &PgConnectOptions {
        &self.0
    }
}

/// Such as `db.example:5432/podherd`.
impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let database = self.0.get_database().unwrap_or(self.0.get_username());
        write!(f, "{}:{}/{database}", self.0.get_host(), self.0.get_port())
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl UrlSource {
    pub fn read(&self) -> Result<DatabaseUrl, String> {
        match self {
            Self::Given(url) => Ok(url.clone()),
            Self::File(path) => {
                let text = crate::input::read_text(path, 1).map_err(|error| format!("{error:#}"));
                text.and_then(DatabaseUrl::try_from)
                    .map_err(|problem| format!("store.url_file {}: {problem}", path.display()))
            }
        }
    }
}
