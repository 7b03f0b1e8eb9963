//! Labels that are stored once for all the objects that have them.
//!
//! A Node has dozens, and all but a few are those of every other Node. In a map of its own they take
//! 5 KiB, which in a large cluster is most of our memory.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex};

use serde::{Deserialize, Serialize};

use crate::Locked;

type Label = (String, String);

static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);

/// An object's labels, sorted by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(from = "BTreeMap<String, String>", into = "BTreeMap<String, String>")]
pub struct Labels(Vec<Arc<Label>>);

impl Labels {
    /// A label's value.
    pub fn get(&self, name: &str) -> Option<&str> {
        let index = self.0.binary_search_by(|label| label.0.as_str().cmp(name)).ok()?;
        self.0.get(index).map(|label| label.1.as_str())
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|label| (label.0.as_str(), label.1.as_str()))
    }

    /// Sets a label.
    pub fn insert(&mut self, name: String, value: String) {
        *self = self.0.iter().map(|label| Label::clone(label)).chain([(name, value)]).collect();
    }

    /// Removes a label, if it is there.
    pub fn remove(&mut self, name: &str) {
        self.0.retain(|label| label.0 != name);
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        let (mut known, mut shared) = (KNOWN.locked(), Vec::with_capacity(labels.len()));
        shared.extend(labels.into_iter().map(|label| known.share(label)));
        Self(shared)
    }
}

impl From<Labels> for BTreeMap<String, String> {
    fn from(labels: Labels) -> Self {
        labels.0.into_iter().map(Arc::unwrap_or_clone).collect()
    }
}

impl FromIterator<Label> for Labels {
    fn from_iter<I: IntoIterator<Item = Label>>(labels: I) -> Self {
        BTreeMap::from_iter(labels).into()
    }
}

#[derive(Default)]
struct Known {
    labels: HashSet<Arc<Label>>,
    /// The size at which those that no object has any more are dropped.
    sweep_at: usize,
}

impl Known {
    fn share(&mut self, label: Label) -> Arc<Label> {
        if let Some(known) = self.labels.get(&label) {
            return known.clone();
        }
        if self.labels.len() >= self.sweep_at {
            self.labels.retain(|label| Arc::strong_count(label) > 1);
            self.sweep_at = 2 * self.labels.len() + 64;
        }
        let label = Arc::new(label);
        self.labels.insert(label.clone());
        label
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn they_read_as_the_map_did(labels in prop::collection::btree_map("[ab]{0,3}", "[xy]?", 0..9), name in "[ab]{0,3}") {
            let (mut shared, mut labels) = (Labels::from(labels.clone()), labels);
            prop_assert_eq!(shared.get(&name), labels.get(&name).map(String::as_str));
            shared.insert(name.clone(), "z".into());
            shared.remove("a");
            labels.insert(name, "z".into());
            labels.remove("a");
            prop_assert!(shared.iter().eq(labels.iter().map(|(name, value)| (&**name, &**value))));
        }
    }

    #[test]
    fn a_label_is_stored_once_and_only_while_it_is_used() {
        let mut known = Known::default();
        let label = |value: usize| ("host".to_owned(), value.to_string());
        let kept = known.share(label(0));
        (1..1000).for_each(|value| drop(known.share(label(value))));
        assert!(Arc::ptr_eq(&kept, &known.share(label(0))));
        assert!(known.labels.len() < 100);
    }
}
