//! Which objects a listing or a watch is about.

use serde_json::Value;

use super::request::Target;
use crate::objects::text;

pub struct Selector {
    namespace: String,
    requirements: Vec<Requirement>,
}

struct Requirement {
    /// The way from the object to a label or a field.
    path: Vec<String>,
    /// The values that match. With `None`, any does.
    values: Option<Vec<String>>,
    is_negated: bool,
    /// A field that is absent is empty, while such a label has no value at all.
    is_field: bool,
}

impl Selector {
    pub fn of(target: &Target) -> Self {
        let [labels, fields] =
            ["labelSelector", "fieldSelector"].map(|it| target.parameter(it).unwrap_or_default());
        let labels = terms(&labels).map(|term| Requirement::parse(term, false));
        let fields = terms(&fields).map(|term| Requirement::parse(term, true));
        Self { namespace: target.namespace.into(), requirements: labels.chain(fields).collect() }
    }

    pub fn matches(&self, object: &Value) -> bool {
        (self.namespace.is_empty() || text(&object["metadata"]["namespace"]) == self.namespace)
            && self.requirements.iter().all(|requirement| requirement.matches(object))
    }
}

/// Splits a selector at the commas that are outside parentheses.
fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_in_set = false;
    let separates = move |character| {
        is_in_set = (is_in_set || character == '(') && character != ')';
        character == ',' && !is_in_set
    };
    selector.split(separates).map(str::trim).filter(|term| !term.is_empty())
}

impl Requirement {
    fn parse(term: &str, is_field: bool) -> Self {
        let operators =
            [(" notin ", true), (" in ", false), ("!=", true), ("==", false), ("=", false)];
        let comparison = operators.into_iter().find_map(|(operator, is_negated)| {
            let (key, values) = term.split_once(operator)?;
            let values = values.trim_matches([' ', '(', ')']).split(',');
            Some((key.trim(), Some(values.map(|it| it.trim().to_owned()).collect()), is_negated))
        });
        let (key, values, is_negated) =
            comparison.unwrap_or((term.trim_start_matches('!'), None, term.starts_with('!')));
        let path =
            if is_field { key.split('.').collect() } else { vec!["metadata", "labels", key] };
        Self { path: path.into_iter().map(str::to_owned).collect(), values, is_negated, is_field }
    }

    fn matches(&self, object: &Value) -> bool {
        let found = self.path.iter().fold(object, |value, step| &value[step]).as_str();
        let holds = found.or(self.is_field.then_some("")).is_some_and(|found| {
            self.values.as_ref().is_none_or(|values| values.iter().any(|value| value == found))
        });
        holds != self.is_negated
    }
}
