//! A caller's label selector, normalised so that its length does not add to the cost of a match.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use super::{Pairs, Requirement, Selector, Test, Text};

/// Matches the same labels as the selector that it is made from, in one pass over them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelMatcher {
    by_key: BTreeMap<Text, Allowed>,
    /// How many of the keys must be present.
    required: usize,
}

/// All requirements on one key, merged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Allowed {
    is_required: bool,
    is_forbidden: bool,
    only: Option<BTreeSet<Text>>,
    except: BTreeSet<Text>,
    above: Option<i64>,
    below: Option<i64>,
}

impl LabelMatcher {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn matches(&self, labels: &Pairs) -> bool {
        if self.is_empty() {
            return true;
        }
        let mut found = 0;
        for (key, value) in labels.iter() {
            let Some(allowed) = self.by_key.get(key) else { continue };
            if !allowed.admits(value) {
                return false;
            }
            found += usize::from(allowed.is_required);
        }
        found >= self.required
    }

    /// A label that every match has, with the values that it can have.
    pub fn fixed_label(&self) -> Option<(&Text, &BTreeSet<Text>)> {
        self.by_key.iter().find_map(|(key, allowed)| Some((key, allowed.only.as_ref()?)))
    }

    /// An equivalent selector, with no requirement twice.
    pub fn to_selector(&self) -> Selector {
        let of_key = |(key, allowed): (&Text, &Allowed)| {
            Vec::from_iter(allowed.tests().map(|test| Requirement { key: key.clone(), test }))
        };
        Selector(self.by_key.iter().flat_map(of_key).collect())
    }
}

impl Allowed {
    fn add(&mut self, test: Test) {
        self.is_required |= !matches!(test, Test::Absent | Test::NotIn(_));
        match test {
            Test::Exists => {}
            Test::Absent => self.is_forbidden = true,
            Test::In(mut values) => {
                values.retain(|value| self.only.as_ref().is_none_or(|earlier| earlier.contains(value)));
                self.only = Some(values.into_iter().collect());
            }
            Test::NotIn(values) => self.except.extend(values),
            Test::Above(bound) => self.above = Some(self.above.map_or(bound, |earlier| earlier.max(bound))),
            Test::Below(bound) => self.below = Some(self.below.map_or(bound, |earlier| earlier.min(bound))),
        }
    }

    fn admits(&self, value: &str) -> bool {
        let number = || value.parse::<i64>().ok();
        !self.is_forbidden
            && self.only.as_ref().is_none_or(|only| only.contains(value))
            && !self.except.contains(value)
            && self.above.is_none_or(|bound| number().is_some_and(|number| number > bound))
            && self.below.is_none_or(|bound| number().is_some_and(|number| number < bound))
    }

    fn tests(&self) -> impl Iterator<Item = Test> + use<> {
        let list = |values: &BTreeSet<Text>| values.iter().cloned().collect();
        let tests = [
            (self.is_required && self.only.is_none()).then_some(Test::Exists),
            self.is_forbidden.then_some(Test::Absent),
            self.only.as_ref().map(|only| Test::In(list(only))),
            (!self.except.is_empty()).then(|| Test::NotIn(list(&self.except))),
            self.above.map(Test::Above),
            self.below.map(Test::Below),
        ];
        tests.into_iter().flatten()
    }
}

impl From<Selector> for LabelMatcher {
    fn from(selector: Selector) -> Self {
        let mut by_key = BTreeMap::<Text, Allowed>::new();
        for Requirement { key, test } in selector.0 {
            by_key.entry(key).or_default().add(test);
        }
        Self { required: by_key.values().filter(|allowed| allowed.is_required).count(), by_key }
    }
}

impl FromStr for LabelMatcher {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Selector>().map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn repeated_requirements_become_one() {
        let matcher: LabelMatcher = ("!a,b!=1,b!=2,".repeat(500) + "c in (x,y),c in (y,z)").parse().unwrap();
        assert_eq!(matcher.to_selector().to_string(), "!a,b notin (1,2),c=y");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_matches_what_its_selector_does(
            terms in prop::collection::vec(r"!?[ab]|[ab](=|!=)[12x]?|[ab][<>][0-3]|[ab] (in|notin) \([12x],[12x]\)", 0..4),
            labels in prop::collection::btree_map("[abc]", "[12x]?", 0..4),
        ) {
            let selector: Selector = terms.join(",").parse().unwrap();
            let labels = Pairs::from_iter(labels.iter().map(|(key, value)| (key.as_str(), value.as_str())));
            let matcher = LabelMatcher::from(selector.clone());
            prop_assert_eq!(matcher.matches(&labels), selector.matches(&labels));
            prop_assert_eq!(matcher.to_selector().matches(&labels), selector.matches(&labels));
        }
    }
}
