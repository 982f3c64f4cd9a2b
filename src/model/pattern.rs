//! Recognising containers by name and image.

use serde::Deserialize;

use super::Container;

/// A name in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Glob(pub String);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        let Some((head, tail)) = self.0.split_once('*') else {
            return self.0 == text;
        };
        let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
        let between = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
        let skip_past = |rest: &'_ str, part: &str| rest.find(part).map(|at| at + part.len());
        between
            .and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(&rest[skip_past(rest, part)?..])))
            .is_some()
    }
}

/// Matches a container that has one of the names, or an image from one of the repositories.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerPattern {
    pub names: Vec<Glob>,
    pub images: Vec<Glob>,
}

impl ContainerPattern {
    pub fn matches(&self, container: &Container) -> bool {
        let (repository, _) = split_image(&container.image);
        self.names.iter().any(|name| name.matches(&container.name))
            || self.images.iter().any(|image| image.matches(repository))
    }
}

/// An image reference's repository and tag. A registry's port is not a tag, nor is a digest.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let named = image.split_once('@').map_or(image, |(named, _digest)| named);
    match named.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (named, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_run() {
        let matches = |glob: &str, text| Glob(glob.into()).matches(text);
        assert!(matches("wait", "wait") && !matches("wait", "waiter"));
        assert!(matches("plugin-*", "plugin-") && matches("*/proxy*2", "a/b/proxyv2"));
        assert!(!matches("ab*ba", "aba") && !matches("*a*b*", "ba"));
    }

    #[test]
    fn ports_and_digests_are_not_tags() {
        assert_eq!(split_image("host:5000/proxyv2"), ("host:5000/proxyv2", None));
        assert_eq!(split_image("host:5000/proxyv2:1.20@sha256:ab"), ("host:5000/proxyv2", Some("1.20")));
    }
}
