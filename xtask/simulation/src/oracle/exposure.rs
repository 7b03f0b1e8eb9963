//! Who may reach each port at any moment.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use sandbox::Listener;

use super::violation::{Kind, Violation};
use super::want::{Want, covers, parse_ranges};
use crate::script::PORT_BLOCK;

/// By block of ports. A block stays after its Service has gone, as its load balancer may.
#[derive(Default)]
pub struct Exposure(BTreeMap<u16, Block>);

#[derive(Default)]
struct Block {
    title: String,
    /// Every range that the Service has had since the cloud last caught up. A job that was started
    /// for older ranges cannot be called back, so the new ones alone are too strict.
    allowed: Vec<IpNet>,
    /// Its ports and their sources, once it is paused and the work in hand has ended.
    frozen: Option<BTreeSet<(u16, BTreeSet<String>)>>,
}

impl Exposure {
    pub fn saw(&mut self, title: &str, want: &Want) {
        let block = self.0.entry(want.block).or_default();
        title.clone_into(&mut block.title);
        if want.is_wanted && !covers(&block.allowed, &want.ranges) {
            block.allowed.extend(&want.ranges);
        }
        block.frozen.take_if(|_| !want.is_paused);
    }

    pub fn saw_gone(&mut self, want: &Want) {
        self.0.entry(want.block).or_default().frozen = None;
    }

    pub fn settled(&mut self, want: &Want, listeners: &[Listener]) {
        let (block, own) = (self.0.entry(want.block).or_default(), of_block(listeners, want.block));
        if want.is_paused {
            block.frozen = Some(own.map(|it| (it.address.port(), it.sources.clone())).collect());
        } else if want.is_wanted && own.into_iter().all(|it| is_within(it, &want.ranges)) {
            block.allowed.clone_from(&want.ranges);
        }
    }

    pub fn check(&self, listener: &Listener) -> Option<Violation> {
        let (port, sources) = (listener.address.port(), &listener.sources);
        let Block { title, allowed, frozen } = self.0.get(&(port / PORT_BLOCK))?;
        if !is_within(listener, allowed) {
            let what = format!("{title} allows {allowed:?}, but port {port} admits {sources:?}");
            return Some(Kind::TooOpen.because(what));
        }
        let is_changed = !frozen.as_ref()?.contains(&(port, sources.clone()));
        let what = || format!("{title} is paused, but port {port} now admits {sources:?}");
        is_changed.then(|| Kind::PauseIgnored.because(what()))
    }
}

pub fn of_block(listeners: &[Listener], block: u16) -> impl Iterator<Item = &Listener> {
    listeners.iter().filter(move |listener| listener.address.port() / PORT_BLOCK == block)
}

pub fn is_within(listener: &Listener, ranges: &[IpNet]) -> bool {
    covers(ranges, &parse_ranges(&listener.sources))
}
