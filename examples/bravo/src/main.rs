//! Load balancers for a made-up cloud. `docs/writing-a-provider.md` walks through it.

mod provider;

fn main() -> std::process::ExitCode {
    ccm_core::App::new(provider::Bravo).run()
}
