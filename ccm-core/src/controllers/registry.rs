//! The controllers of one binary, and which of them `--controllers` turns on.

use super::{Controller, lifecycle, node, route, service};
use crate::{Error, Result};

pub(crate) struct Registry(Vec<Controller>);

impl Registry {
    pub fn built_in() -> Self {
        Self(vec![
            node::controller(),
            lifecycle::controller(),
            service::controller(),
            route::controller(),
        ])
    }

    /// Adds a controller, in place of any of the same name.
    pub fn add(&mut self, controller: Controller) {
        self.remove(controller.name);
        self.0.push(controller);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|controller| !controller.answers_to(name));
    }

    /// Each name, with its aliases.
    pub fn describe(&self) -> String {
        let describe = |controller: &Controller| match &controller.aliases[..] {
            [] => controller.name.to_owned(),
            aliases => format!("{} ({})", controller.name, aliases.join(", ")),
        };
        self.0.iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// As upstream: the first entry that names a controller decides, and one that is not named runs
    /// only if `*` is there.
    pub fn select(mut self, entries: &[String]) -> Result<Vec<Controller>> {
        let entries: Vec<(&str, bool)> = entries
            .iter()
            .map(|entry| {
                entry.strip_prefix('-').map_or((entry.as_str(), true), |name| (name, false))
            })
            .collect();
        let is_known = |&(name, is_on): &(&str, bool)| {
            (name == "*" && is_on) || self.0.iter().any(|known| known.answers_to(name))
        };
        if let Some((unknown, _)) = entries.iter().find(|entry| !is_known(entry)) {
            return Err(Error::invalid(format!(
                "--controllers: \"{unknown}\" is no controller; choose from {}",
                self.describe()
            )));
        }
        self.0.retain(|controller| {
            let named = entries.iter().find(|(name, _)| controller.answers_to(name));
            named.map_or(entries.contains(&("*", true)), |(_, is_on)| *is_on)
        });
        Ok(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(registry: Registry, list: &str) -> Result<Vec<&'static str>> {
        let entries: Vec<String> = list.split(',').map(str::to_owned).collect();
        Ok(registry.select(&entries)?.iter().map(Controller::short_name).collect())
    }

    #[test]
    fn the_first_entry_that_names_a_controller_decides() {
        let select = |list| select(Registry::built_in(), list).unwrap();
        assert_eq!(select("*,-service"), ["cloud-node", "cloud-node-lifecycle", "route"]);
        assert_eq!(select("service-lb-controller,-service"), ["service"]);
        assert_eq!(select("-node-route-controller,route,cloud-node"), ["cloud-node"]);
        assert!(select("-route").is_empty());
    }

    #[test]
    fn a_removed_controller_takes_its_aliases_along_and_other_registries_keep_it() {
        let mut registry = Registry::built_in();
        registry.remove("service-lb-controller");
        registry.add(Controller::new("extra", |_| async { Ok(()) }));
        let error = select(registry, "*,-service").unwrap_err().to_string();
        assert!(
            error.contains("\"service\" is no controller") && error.ends_with("(route), extra"),
            "{error}"
        );
        assert_eq!(select(Registry::built_in(), "service").unwrap(), ["service"]);
    }
}
