//! A command line that has been read and checked.

use crate::controllers::registry::Registry;
use crate::{Flags, Problems, Profile, Provider, Result};

pub(crate) struct Invocation {
    pub provider: Box<dyn Provider>,
    pub profile: Profile,
    pub flags: Flags,
    pub controllers: Registry,
}

pub(crate) fn validate(flags: &Flags, profile: &Profile) -> Result<()> {
    let mut problems = Problems::default();
    let provider = flags.text("cloud-provider");
    if !provider.is_empty() && provider != profile.name && !profile.aliases.contains(&provider) {
        problems.add(format!(
            "--cloud-provider: this binary serves {}, not \"{provider}\"; correct or drop the flag",
            profile.name
        ));
    }
    for (name, least) in [
        ("concurrent-service-syncs", 1),
        ("concurrent-node-syncs", 1),
        ("concurrent-node-status-updates", 0),
        ("max-members", 0),
    ] {
        if !(least..=i64::from(i32::MAX)).contains(&flags.integer(name)) {
            problems.add(format!("--{name} must be {least} or more, and fit 32 bits"));
        }
    }
    if flags.boolean("ignore-classless-services") && flags.text("load-balancer-class").is_empty() {
        problems.add("--ignore-classless-services needs --load-balancer-class; to serve no Service, use --controllers=*,-service");
    }
    for gate in flags.list("feature-gates").iter().filter(|gate| !gate.trim().is_empty()) {
        if gate
            .split_once('=')
            .is_none_or(|(_, value)| crate::config::parse_bool(value.trim()).is_err())
        {
            problems.add(format!("--feature-gates: write \"{gate}\" as Name=true or Name=false"));
        }
    }
    if !["table", "json"].contains(&flags.text("output")) {
        problems.add("--output must be table or json");
    }
    if !["changes", "disruptive", "warnings"].contains(&flags.text("fail-on")) {
        problems.add("--fail-on must be changes, disruptive or warnings");
    }
    problems.finish()
}
