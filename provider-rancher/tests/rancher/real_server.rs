//! What `cargo xtask live` uses on a real server, tried on the simulator.

use anyhow::Result;
use sandbox::{Fault, Options, Simulator};
use sandbox_rancher::Rancher;

use crate::world::*;

#[tokio::test]
async fn the_differential_run_finds_a_server_that_refuses_one_write() -> Result<()> {
    let rancher = Rancher::serve(Options::default()).await?;
    for name in ["host-a", "host-b"] {
        rancher.add_machine(name).await?;
    }
    assert_eq!(rancher.differences(0).await?, [""; 0]);
    rancher.traffic().fail("update loadbalancerservices", 1, Fault::Forged("{}"));
    assert_says(rancher.differences(1).await?.concat(), "PUT loadbalancerservices");
    Ok(())
}
