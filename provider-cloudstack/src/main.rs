//! The `ccm-cloudstack` program.

fn main() -> std::process::ExitCode {
    ccm_core::App::new(provider_cloudstack::CloudStack::default()).run()
}
