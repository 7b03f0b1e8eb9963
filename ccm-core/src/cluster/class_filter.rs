//! Which Services this controller serves, by `spec.loadBalancerClass`.

use crate::{Flags, Service};

#[derive(Clone, Debug)]
pub(crate) struct ClassFilter {
    pub class: Option<String>,
    pub takes_classless: bool,
}

impl ClassFilter {
    pub fn from_flags(flags: &Flags) -> Self {
        let class =
            Some(flags.text("load-balancer-class").to_owned()).filter(|class| !class.is_empty());
        Self { class, takes_classless: !flags.boolean("ignore-classless-services") }
    }

    /// Whether a Service of this class, or of none, is ours.
    pub fn takes(&self, class: Option<&str>) -> bool {
        class.map_or(self.takes_classless, |class| self.class.as_deref() == Some(class))
    }

    pub fn covers(&self, service: &Service) -> bool {
        service.is_load_balancer() && self.takes(service.spec.load_balancer_class.as_deref())
    }
}
