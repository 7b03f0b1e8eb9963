//! Gathers the flags of the framework and of a provider.

use super::common;
use super::parser::Section;
use crate::{Error, Profile, Result};

/// Every flag of a binary: the provider's, those added to its builder, and the framework's with the
/// provider's defaults.
pub(crate) fn sections(profile: &Profile, added: &[Section]) -> Result<Vec<Section>> {
    let mut sections =
        vec![Section::new("Cloud", common::CLOUD), Section::new(profile.title, &profile.flags)];
    sections.extend_from_slice(added);
    let controllers = Vec::from_iter(common::CONTROLLERS.iter().map(|flag| flag.inherited()));
    sections.extend([
        Section::new("Kubernetes", common::KUBERNETES),
        Section::new("Controllers", &controllers),
        Section::new("Leader election", common::ELECTION),
        Section::new("Health and metrics", crate::serving::FLAGS),
        Section::new("Commands", common::COMMANDS),
        Section::new("Output", common::OUTPUT),
        Section::new("Accepted for compatibility", common::IGNORED),
    ]);
    let mut names = std::collections::HashSet::new();
    for flag in sections.iter_mut().flat_map(|section| &mut section.flags) {
        if !names.insert(flag.name) {
            return Err(Error::invalid(format!("--{} is defined twice", flag.name)));
        }
        if let Some((_, default)) = profile.defaults.iter().find(|(name, _)| *name == flag.name) {
            flag.default = default;
        }
    }
    match profile.defaults.iter().find(|(name, _)| !names.contains(name)) {
        Some((name, _)) => Err(Error::invalid(format!(
            "the provider gives a default to --{name}, which is no flag"
        ))),
        None => Ok(sections),
    }
}
