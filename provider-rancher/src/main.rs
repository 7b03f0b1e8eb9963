//! `ccm-rancher`: the cloud controller manager for Rancher 1.x.

use std::process::ExitCode;

fn main() -> ExitCode {
    ccm_core::App::new(provider_rancher::Rancher::default()).run()
}
