use std::{fmt, mem::replace, sync::Arc};

use memchr::{memchr, memchr_iter};

/// Labels or annotations, sorted and packed into one shared allocation.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Pairs(Arc<str>);

/// Ends each key and each value. Kubernetes allows it only in annotation values, which lose it.
const END: u8 = 0;

impl Pairs {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        // Several times as fast as `split`, and every update reads these many times.
        let mut start = 0;
        let mut parts = memchr_iter(END, self.0.as_bytes()).map(move |end| &self.0[replace(&mut start, end + 1)..end]);
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(candidate, _)| *candidate == key).map(|(_, value)| value)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The items of a comma-separated value.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.get(key).unwrap_or_default().split(',').map(str::trim).filter(|item| !item.is_empty())
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_unstable();
        let size = pairs.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
        let mut packed = String::with_capacity(size);
        for text in pairs.into_iter().flat_map(<[&str; 2]>::from) {
            match memchr(END, text.as_bytes()) {
                None => packed.push_str(text),
                Some(_) => packed.extend(text.split(char::from(END))),
            }
            packed.push(END.into());
        }
        Self(packed.into())
    }
}

impl fmt::Debug for Pairs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_values_and_separators_do_not_shift_other_pairs() {
        let pairs = Pairs::from_iter([("z", ""), ("a", "x\0b\0y"), ("m", " one, ,two")]);
        assert_eq!(Vec::from_iter(pairs.iter()), [("a", "xby"), ("m", " one, ,two"), ("z", "")]);
        assert_eq!(pairs.get("b"), None);
        assert_eq!(Vec::from_iter(pairs.list("m")), ["one", "two"]);
    }
}
