//! The `ccm-harvester` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    ccm_core::App::new(provider_harvester::Harvester).run()
}
