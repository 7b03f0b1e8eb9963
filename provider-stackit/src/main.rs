//! The `ccm-stackit` binary.

fn main() -> std::process::ExitCode {
    ccm_core::App::new(provider_stackit::Stackit).run()
}
