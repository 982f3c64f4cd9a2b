//! Kubernetes label selectors.

use std::{collections::BTreeSet, fmt, iter::Peekable, str::FromStr};

use super::{Pairs, Text, check_label_key, check_label_value};

/// Matches the labels that meet all its requirements, so the empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: Text,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    Exists,
    Absent,
    In(Vec<Text>),
    /// Also met where the label is absent.
    NotIn(Vec<Text>),
    Above(i64),
    Below(i64),
}

impl Selector {
    /// The same text for selectors that differ only in their order or spelling.
    pub fn canonical(&self) -> String {
        let terms = self.0.iter().map(|requirement| Self(vec![requirement.clone()]).to_string());
        Vec::from_iter(BTreeSet::from_iter(terms)).join(",")
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|requirement| requirement.key.as_str())
    }

    pub fn matches(&self, labels: &Pairs) -> bool {
        self.0.iter().all(|Requirement { key, test }| test.passes(labels.get(key)))
    }
}

impl Test {
    fn passes(&self, value: Option<&str>) -> bool {
        let among = |values: &[Text]| value.is_some_and(|value| values.iter().any(|other| other == value));
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::In(values) => among(values),
            Self::NotIn(values) => !among(values),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser(tokens(text).peekable());
        let mut requirements = Vec::new();
        if parser.0.peek().is_some() {
            loop {
                requirements.push(parser.requirement()?);
                match parser.0.next() {
                    None => break,
                    Some(",") => {}
                    other => return Err(unexpected("',' or the end", other)),
                }
            }
        }
        Ok(Self(requirements))
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "," })?;
            match test {
                Test::Exists => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", values[0]),
                Test::In(values) => write!(f, "{key} in ({})", values.join(",")),
                Test::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

const PUNCTUATION: [char; 7] = ['=', '!', '(', ')', ',', '<', '>'];

fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let length = match rest.find(|c: char| c.is_whitespace() || PUNCTUATION.contains(&c)) {
            Some(0) if rest.starts_with("==") || rest.starts_with("!=") => 2,
            Some(0) => 1,
            found => found.unwrap_or(rest.len()),
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        (!token.is_empty()).then_some(token)
    })
}

struct Parser<I: Iterator>(Peekable<I>);

impl<'a, I: Iterator<Item = &'a str>> Parser<I> {
    fn requirement(&mut self) -> Result<Requirement, String> {
        let negated = self.0.next_if_eq(&"!").is_some();
        let key = self.word().ok_or_else(|| unexpected("a label key", self.0.next()))?;
        check_label_key(key)?;
        let test = if negated { Test::Absent } else { self.test()? };
        Ok(Requirement { key: key.into(), test })
    }

    fn test(&mut self) -> Result<Test, String> {
        Ok(match self.0.next_if(|token| *token != ",") {
            None => Test::Exists,
            Some("=" | "==") => Test::In(vec![self.value()?]),
            Some("!=") => Test::NotIn(vec![self.value()?]),
            Some("in") => Test::In(self.values()?),
            Some("notin") => Test::NotIn(self.values()?),
            Some(">") => Test::Above(self.number()?),
            Some("<") => Test::Below(self.number()?),
            other => return Err(unexpected("one of =, ==, !=, in, notin, <, >", other)),
        })
    }

    fn values(&mut self) -> Result<Vec<Text>, String> {
        if self.0.next_if_eq(&"(").is_none() {
            return Err(unexpected("'('", self.0.next()));
        }
        let mut values = Vec::new();
        loop {
            values.push(self.value()?);
            match self.0.next() {
                Some(",") => {}
                Some(")") => return Ok(values),
                other => return Err(unexpected("',' or ')'", other)),
            }
        }
    }

    fn number(&mut self) -> Result<i64, String> {
        let value = self.value()?;
        value.parse().map_err(|_| unexpected("an integer", Some(&value)))
    }

    /// A label's value may be empty.
    fn value(&mut self) -> Result<Text, String> {
        let value = self.word().unwrap_or_default();
        check_label_value(value).map(|()| value.into())
    }

    fn word(&mut self) -> Option<&'a str> {
        self.0.next_if(|token| !token.starts_with(PUNCTUATION))
    }
}

fn unexpected(wanted: &str, found: Option<&str>) -> String {
    match found {
        Some(token) => format!("expected {wanted}, found {:?}", super::shorten(token, 80)),
        None => format!("expected {wanted}, found the end"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_matches_as_in_kubernetes() {
        let labels = Pairs::from_iter([("app", "etl"), ("a.io/try", "3"), ("blank", "")]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in [
            "",
            " ",
            "app",
            "!x",
            "app==etl",
            "x!=y",
            "app in (a, etl)",
            "x notin (a)",
            "a.io/try>2",
            "blank=",
            "blank in (a,),app",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in ["x", "!app", "app=", "app!=etl", "app notin (etl)", "a.io/try<3", "app>1", "app,x"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn errors_name_what_is_wrong() {
        for (text, complaint) in [
            ("app in (a", "expected ',' or ')', found the end"),
            ("app in a", "expected '(', found \"a\""),
            ("app=a,", "expected a label key, found the end"),
            ("app=a b", "expected ',' or the end, found \"b\""),
            ("app like x", "found \"like\""),
            ("app=é", "\"é\" is not valid"),
            ("!app=a", "found \"=\""),
            ("n>x", "expected an integer"),
        ] {
            let error = text.parse::<Selector>().unwrap_err();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }
}
