//! A complete cloud controller manager for a made-up cloud: its servers, load balancers and routes,
//! and a controller of its own. `docs/writing-a-provider.md` walks through it.

mod api;
mod instances;
mod load_balancers;
mod maintenance;
mod routes;

use std::process::ExitCode;

use ccm_core::{App, Cloud, Controller, Flag, Profile, Provider, Result, Setup, async_trait};

use self::api::Api;

const URL: Flag = Flag::text("acme-url", "", "URL of the Acme API");

fn main() -> ExitCode {
    let maintenance = Controller::new("maintenance-controller", maintenance::run);
    App::new(Acme)
        .add_controller(maintenance.with_alias("maintenance"))
        .add_flags("Maintenance", &[maintenance::PERIOD])
        .run()
}

pub(crate) struct Acme;

#[async_trait]
impl Provider for Acme {
    fn profile(&self) -> Profile {
        Profile::new("acme", "Acme").with_flags(&[URL]).with_metrics(&[maintenance::DUE])
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let api = Api::new(setup.http().build()?, setup.flags().text("acme-url"))?;
        Ok(Cloud::new()
            .with_instances(api.clone())
            .with_load_balancers(api.clone())
            .with_routes(api.clone())
            .with_extension(api))
    }
}
