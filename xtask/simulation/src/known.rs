//! Failures that are known and not yet fixed. A test requires each to fail, so a fix deletes its row.

use crate::oracle::Kind::{self, *};
use crate::provider::Provider::{self, *};
use crate::script::Feature::{self, *};
use crate::script::Setup;

pub struct Known(
    pub Provider,
    pub Kind,
    /// `--pass-known` passes over this kind only on the seeds that have all of these.
    pub &'static [Feature],
    /// A seed, and those of its events that the failure needs.
    pub u64,
    pub &'static [usize],
);

pub const KNOWN: &[Known] = &[
    // A refusal stops a served Service's members from following the Nodes.
    Known(Cloudstack, RefusedMembers, &[InvalidEdits], 6036, &[1, 3, 7]),
    Known(Stackit, RefusedMembers, &[InvalidEdits], 0, &[1, 4, 20]),
    Known(Rancher, RefusedMembers, &[InvalidEdits], 10, &[47, 84, 95, 113]),
    // With no eligible Node, or beside a refusal, a removed port stays open.
    Known(Cloudstack, LeftOpen, &[], 3654, &[2, 41, 47]),
    Known(Stackit, LeftOpen, &[InvalidEdits], 13, &[65, 68, 69, 70]),
    Known(Rancher, LeftOpen, &[InvalidEdits], 0, &[36, 45, 49, 58]),
    // An edit during a job loses the next change of the Nodes.
    Known(Cloudstack, WrongMembers, &[], 2944, &[2, 15, 24, 26, 27]),
    // A change ends with the members that it began with, and Ready is published for those.
    Known(Cloudstack, ReadyEarly, &[], 260, &[0, 3, 6, 7]),
    Known(Rancher, ReadyEarly, &[], 757, &[0, 2, 10]),
    // Of two Services that come within a second, each takes itself for the first of their name.
    Known(Cloudstack, NameSplit, &[Sharers], 4662, &[33, 34]),
    // A Service that is named by leaseweb's `keep-ip` is not known to its sharers.
    Known(Cloudstack, NameSplit, &[Sharers, Aliases], 12430, &[0, 1]),
    // A refused or paused Service holds up the others of its name.
    Known(Cloudstack, HeldUp, &[], 350, &[13, 23]),
    Known(Stackit, HeldUp, &[], 350, &[13, 23]),
    Known(Harvester, HeldUp, &[], 396, &[18, 36]),
    Known(Darvaza, HeldUp, &[], 14, &[21, 30]),
    // When `default/kubernetes` is made again, the cluster no longer knows what it has marked.
    Known(Cloudstack, KeptLost, &[NewClusterId], 9309, &[1, 4, 5, 19, 22]),
    Known(Stackit, KeptLost, &[NewClusterId], 866, &[9, 12, 15, 34, 40]),
    Known(Harvester, KeptLost, &[NewClusterId], 369, &[5, 16, 55, 78, 81]),
    Known(Cloudstack, Leaked, &[NewClusterId], 866, &[9, 12, 15]),
    Known(Stackit, Leaked, &[NewClusterId], 866, &[9, 12, 15]),
    Known(Harvester, Leaked, &[NewClusterId], 1484, &[2, 6, 8]),
    Known(Cloudstack, WrongRoutes, &[NewClusterId], 4544, &[6, 11, 15]),
    Known(Stackit, WrongRoutes, &[NewClusterId], 2656, &[10, 31, 39]),
    Known(Rancher, Leaked, &[NewClusterId], 15, &[29, 31, 36]),
    // A restored Service is believed because of its status.
    Known(Darvaza, AddressTaken, &[ServiceRestores], 1107, &[2, 4]),
];

/// The row that explains a failure of this kind, if there is one.
pub fn find(setup: &Setup, kind: Kind) -> Option<&'static Known> {
    KNOWN.iter().find(|Known(provider, known, needs, ..)| {
        (*provider, *known) == (setup.provider, kind) && needs.iter().all(|it| setup.has(*it))
    })
}
