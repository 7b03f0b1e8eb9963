//! Annotation definitions: one constant drives both the reader and the reference page.

use std::fmt::Display;

use crate::{Error, Meta, Result};

/// The definition of an annotation that users set or see.
#[derive(Clone, Copy, Debug)]
pub struct Annotation {
    pub(crate) name: &'static str,
    pub(crate) aliases: &'static [&'static str],
    pub(crate) values: &'static str,
    pub(crate) default: &'static str,
    pub(crate) help: &'static str,
    pub(crate) restricts_access: bool,
    pub(crate) changes_in_place: bool,
}

impl Annotation {
    /// `values` and `default` are for the reference page, in Markdown: what may be written, and
    /// what holds when nothing is.
    pub const fn new(
        name: &'static str,
        values: &'static str,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            aliases: &[],
            values,
            default,
            help,
            restricts_access: false,
            changes_in_place: false,
        }
    }

    /// Older names, read in order when the main one is absent.
    #[must_use]
    pub const fn with_aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    /// Says that it keeps clients out, so that a mistyped form of it holds back a new load balancer.
    #[must_use]
    pub const fn restricting_access(self) -> Self {
        Self { restricts_access: true, ..self }
    }

    /// Says that a load balancer takes a new value with no harm to its traffic, so that
    /// `--default-annotations` gives it to served Services too.
    #[must_use]
    pub const fn changing_in_place(self) -> Self {
        Self { changes_in_place: true, ..self }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// The main name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Each name under which the object carries it, with the value; the main name first.
    pub fn entries<'a>(
        &self,
        object: &'a Meta,
    ) -> impl Iterator<Item = (&'static str, &'a str)> + use<'a> {
        self.names().filter_map(|name| Some((name, object.annotation(name)?)))
    }

    /// The value as it was written.
    pub fn get<'a>(&self, object: &'a Meta) -> Option<&'a str> {
        self.entries(object).next().map(|(_, value)| value)
    }

    /// The parsed value. An error names the annotation as the user spelt it.
    pub fn parse<T, E: Display>(
        &self,
        object: &Meta,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some((name, value)) = self.entries(object).next() else { return Ok(None) };
        parse(value).map(Some).map_err(|why| Error::invalid(format!("annotation {name}: {why}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse_bool;

    const FLAG: Annotation = Annotation::new("new", "", "", "").with_aliases(&["old"]);

    fn annotated(pairs: &[(&str, &str)]) -> Meta {
        Meta {
            annotations: pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
            ..Meta::default()
        }
    }

    #[test]
    fn the_main_name_wins_and_errors_use_the_name_written() {
        assert_eq!(FLAG.parse(&annotated(&[]), parse_bool), Ok(None));
        assert_eq!(
            FLAG.parse(&annotated(&[("old", "no"), ("new", "true")]), parse_bool),
            Ok(Some(true))
        );
        let error = FLAG.parse(&annotated(&[("old", "no")]), parse_bool).unwrap_err();
        assert!(error.to_string().starts_with("annotation old: \"no\""), "{error}");
    }
}
