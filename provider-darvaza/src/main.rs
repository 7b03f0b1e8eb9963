//! The cloud controller manager for clusters that have no cloud.

fn main() -> std::process::ExitCode {
    ccm_core::App::new(provider_darvaza::Darvaza::default()).run()
}
