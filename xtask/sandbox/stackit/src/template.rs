//! Path templates, as the routes and the OpenAPI documents write them.

/// The segments of `path` at which `template` has a wildcard, if it matches.
pub(crate) fn captures<'a>(template: &str, path: &'a str) -> Option<Vec<&'a str>> {
    let mut captured = Vec::new();
    for (wanted, given) in template.split('/').zip(path.split('/')) {
        if wanted.starts_with(['*', '{']) {
            captured.push(given);
        } else if wanted != given {
            return None;
        }
    }
    (template.split('/').count() == path.split('/').count()).then_some(captured)
}
