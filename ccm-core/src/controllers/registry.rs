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
        let is_known = |name: &str| self.0.iter().any(|known| known.answers_to(name));
        let mut names =
            entries.iter().filter(|it| *it != "*").map(|it| it.strip_prefix('-').unwrap_or(it));
        if let Some(unknown) = names.find(|name| !is_known(name)) {
            return Err(Error::invalid(format!(
                "--controllers: \"{unknown}\" is no controller; choose from {}",
                self.describe()
            )));
        }
        self.0.retain(|controller| is_selected(controller, entries));
        Ok(self.0)
    }

    /// Whether these entries of `--controllers` turn on a controller that looks machines up.
    pub fn runs_for_nodes(entries: &[String]) -> bool {
        [node::controller(), lifecycle::controller()].iter().any(|it| is_selected(it, entries))
    }
}

fn is_selected(controller: &Controller, entries: &[String]) -> bool {
    let named = entries.iter().find(|it| controller.answers_to(it.strip_prefix('-').unwrap_or(it)));
    named.map_or_else(|| entries.iter().any(|it| it == "*"), |it| !it.starts_with('-'))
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
