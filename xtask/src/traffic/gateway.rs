//! Keeps a firewall, a route table and a real load balancer in step with the simulated cloud.

use std::collections::VecDeque;
use std::fmt::Write;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use sandbox::objects::EVERYONE;
use sandbox::{Listener, Stage};
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::haproxy::Haproxy;
use super::network::ip;
use super::proxy::Proxy;
use crate::isolation::output;

const POLL: Duration = Duration::from_millis(20);
/// Every member has been checked by then. The scenarios act on whole seconds, which must not coincide
/// with a check.
const FIRST_CHECKS: Duration = Duration::from_millis(6400);

pub struct Gateway {
    task: AbortOnDropHandle<Result<()>>,
    is_broken: Arc<AtomicBool>,
    must_restart: Arc<AtomicBool>,
}

impl Gateway {
    /// What the simulator shows takes effect `lag` later.
    pub fn start(stage: Arc<Stage>, uses_haproxy: bool, lag: Duration) -> Self {
        let [is_broken, must_restart] = <[Arc<AtomicBool>; 2]>::default();
        let following = follow(stage, uses_haproxy, lag, is_broken.clone(), must_restart.clone());
        Self { task: AbortOnDropHandle::new(tokio::spawn(following)), is_broken, must_restart }
    }

    /// Starts the health checks afresh, and waits for their first round. What a dead member costs
    /// depends on when its next check comes, so only counts that begin at the same point can be compared.
    pub async fn restart_checks(&self) {
        self.must_restart.store(true, Ordering::Relaxed);
        tokio::time::sleep(FIRST_CHECKS).await;
    }

    /// While it is broken, the cloud's API looks well and no packet gets through.
    pub fn set_broken(&self, is_broken: bool) {
        self.is_broken.store(is_broken, Ordering::Relaxed);
    }

    /// Fails if it has stopped, in which case no count means anything.
    pub async fn check(&mut self) -> Result<()> {
        if self.task.is_finished() { (&mut self.task).await? } else { Ok(()) }
    }
}

async fn follow(
    stage: Arc<Stage>,
    uses_haproxy: bool,
    lag: Duration,
    is_broken: Arc<AtomicBool>,
    must_restart: Arc<AtomicBool>,
) -> Result<()> {
    let (mut haproxy, mut proxy) = (Haproxy::default(), Proxy::default());
    let (mut latest, mut waiting) = (Vec::new(), VecDeque::new());
    let mut routes = Vec::new();
    loop {
        let wanted = stage.cloud.routes().unwrap_or_default();
        block_in_place(|| reroute(&routes, &wanted))?;
        routes = wanted;
        let mut listeners = stage.cloud.listeners();
        // HAProxy staggers its checks in the order of the members, which must not favour a contender.
        listeners.iter_mut().for_each(|listener| listener.targets.sort());
        // HAProxy itself must keep strangers out of a listener that has a rule for it.
        for listener in &mut listeners {
            if listener.directives.iter().any(|line| line.starts_with("tcp-request")) {
                listener.sources = [EVERYONE.to_owned()].into();
            }
        }
        if is_broken.load(Ordering::Relaxed) {
            listeners.iter_mut().for_each(|listener| listener.sources.clear());
        }
        if listeners != latest {
            latest.clone_from(&listeners);
            waiting.push_back((Instant::now() + lag, listeners));
        }
        while let Some((_, listeners)) = waiting.pop_front_if(|(due, _)| *due <= Instant::now()) {
            block_in_place(|| {
                for listener in &listeners {
                    ip(&format!("route replace local {} dev lo", listener.address.ip()))?;
                }
                output(Command::new("nft").arg(firewall(&listeners)?))?;
                if uses_haproxy { haproxy.apply(&listeners) } else { proxy.apply(&listeners) }
            })?;
        }
        if must_restart.swap(false, Ordering::Relaxed) {
            block_in_place(|| haproxy.reload())?;
            proxy.restart_checks();
        }
        tokio::time::sleep(POLL).await;
    }
}

fn reroute(old: &[(String, String)], new: &[(String, String)]) -> Result<()> {
    for (destination, _) in old.iter().filter(|route| !new.contains(route)) {
        ip(&format!("route delete {destination}"))?;
    }
    let mut added = new.iter().filter(|route| !old.contains(route));
    added.try_for_each(|(destination, hop)| ip(&format!("route replace {destination} via {hop}")))
}

/// Drops the first packet of a stranger's connection, as a real firewall does. One `nft` call is
/// one transaction, so the firewall has no gap of its own.
fn firewall(listeners: &[Listener]) -> Result<String> {
    let mut rules = String::from(
        "add table ip cloud; flush table ip cloud; \
         add chain ip cloud ingress { type filter hook input priority 0; }",
    );
    for Listener { address, is_udp, sources, .. } in listeners {
        let first = if *is_udp { "udp" } else { "tcp flags & (syn | ack) == syn tcp" };
        let (ip, port) = (address.ip(), address.port());
        let rule = format!("; add rule ip cloud ingress ip daddr {ip} {first} dport {port}");
        for range in sources {
            write!(rules, "{rule} ip saddr {range} accept")?;
        }
        write!(rules, "{rule} drop")?;
    }
    Ok(rules)
}
