//! Istio's version, by its proxy's image.

use semver::{Prerelease, Version};

use crate::model::split_image;

pub const FIRST_WITH_ENDPOINT: &str = "1.3.0-rc.0";

/// The image's Istio version, if it shows one that is too old.
pub fn too_old(image: &str) -> Option<Version> {
    version_of(image).filter(|found| Version::parse(FIRST_WITH_ENDPOINT).is_ok_and(|first| *found < first))
}

fn version_of(image: &str) -> Option<Version> {
    let (repository, tag) = split_image(image);
    // Rebuilds under other names, such as Maistra's proxyv2-ubi8, count their own versions.
    if !matches!(repository.rsplit('/').next()?, "proxyv2" | "proxy_debug") && !repository.ends_with("istio/proxy") {
        return None;
    }
    let mut parts = tag?.trim_start_matches('v').split('-');
    let numbers = parts.next()?;
    let mut version = Version::parse(numbers).or_else(|_| Version::parse(&format!("{numbers}.0"))).ok()?;
    // Other suffixes, such as `distroless` and `asm.3`, name a build of the release.
    let is_early = |suffix: &&str| ["alpha", "beta", "rc", "snapshot"].iter().any(|stage| suffix.starts_with(stage));
    if let Some(stage) = parts.next().filter(is_early) {
        version.pre = Prerelease::new(stage).ok()?;
    }
    Some(version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_before_the_first_release_candidate_are_named() {
        for (image, found) in [
            ("docker.io/istio/proxyv2:1.2.10", "1.2.10"),
            ("host:5000/proxyv2:1.2@sha256:ab", "1.2.0"),
            ("istio/proxyv2:1.3.0-beta.1", "1.3.0-beta.1"),
            ("istio/proxyv2:1.2.5-distroless", "1.2.5"),
            ("istio/proxy:v0.8.0", "0.8.0"),
        ] {
            assert_eq!(too_old(image).map(|version| version.to_string()).as_deref(), Some(found), "{image}");
        }
    }

    #[test]
    fn newer_and_unknown_versions_proceed() {
        let tags = ["1.3.0-rc.0", "1.3.0-rc.1-distroless", "1.3.0-distroless", "1.3.0-asm.3", "1.3", "1.20", "1.10.0"];
        let unknown = ["latest", "1", "1.2.x", "", "99999999999999999999.0", "1.3.0-rc.00"];
        for tag in tags.into_iter().chain(unknown) {
            assert_eq!(too_old(&format!("gcr.io/istio-release/proxyv2:{tag}")), None, "{tag}");
        }
        for image in ["host:1/proxyv2", "proxyv2@sha256:ab", "busybox:1.2", "maistra/proxyv2-ubi8:1.1.0"] {
            assert_eq!(too_old(image), None, "{image}");
        }
    }
}
