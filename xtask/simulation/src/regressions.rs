//! Runs that have failed. A change to the generator gives their numbers other events.

use crate::provider::Provider::{self, *};
use crate::replay_command;
use crate::run::run;
use crate::script::Script;

/// Each has a seed and those of its events that the failure needed, and must pass.
#[rustfmt::skip]
const REGRESSIONS: &[(Provider, u64, &[usize])] = &[
    // A refused Service's members follow the Nodes.
    (Cloudstack, 6036, &[1, 3, 7]),
    (Stackit, 0, &[1, 4, 20]),
    (Rancher, 10, &[47, 84, 95, 113]),
    // A removed port closes with no eligible Node, and beside a refusal.
    (Cloudstack, 3654, &[2, 41, 47]),
    (Stackit, 13, &[65, 68, 69, 70]),
    (Rancher, 0, &[36, 45, 49, 58]),
    // An edit during a job does not lose the next change of the Nodes.
    (Cloudstack, 2944, &[2, 15, 24, 26, 27]),
    // Ready waits for the latest members, though a change ends with those that it began with.
    (Cloudstack, 260, &[0, 3, 6, 7]),
    (Rancher, 757, &[0, 2, 10]),
    // Two Services of one name that come within a second get one address.
    (Cloudstack, 4662, &[33, 34]),
    // A Service that is named by leaseweb's `keep-ip` is known to its sharers.
    (Cloudstack, 12430, &[0, 1]),
    // A refused or paused Service holds up no other of its name.
    (Cloudstack, 350, &[13, 23]),
    (Stackit, 350, &[13, 23]),
    (Harvester, 396, &[18, 36]),
    (Darvaza, 14, &[21, 30]),
    // The cluster still knows what it has marked when `default/kubernetes` is made again.
    (Cloudstack, 9309, &[1, 4, 5, 19, 22]),
    (Stackit, 866, &[9, 12, 15, 34, 40]),
    (Harvester, 369, &[5, 16, 55, 78, 81]),
    (Cloudstack, 866, &[9, 12, 15]),
    (Stackit, 866, &[9, 12, 15]),
    (Harvester, 1484, &[2, 6, 8]),
    (Cloudstack, 4544, &[6, 11, 15]),
    (Stackit, 2656, &[10, 31, 39]),
    (Rancher, 15, &[29, 31, 36]),
    // A restored status does not prove whose an address is.
    (Darvaza, 1107, &[2, 4]),
    // A copy does not share the named address of an original in its own namespace.
    (Harvester, 86, &[32, 33]),
    (Harvester, 2032, &[26, 60]),
    (Darvaza, 2363, &[0, 3, 4, 7, 10, 20]),
    // A failed write does not make a Service that arrives at a kept address release it.
    (Harvester, 2068, &[2, 3, 6, 7, 28, 30, 31, 32, 33, 34, 42]),
    (Darvaza, 2232, &[21, 22, 34, 40, 52, 56, 59]),
    // A record that a restore of etcd has undone is written again.
    (Darvaza, 2356, &[3, 18, 22, 23, 24, 99]),
    // Restored Services of one name leave an address that has gone to another, with no delay.
    (Harvester, 1027, &[1, 2, 3, 5, 13, 14, 20, 39, 42, 43]),
    // A status that could not be written for a while is written in the end.
    (Darvaza, 14, &[1, 2, 3, 4, 6, 8, 9, 10, 11, 12]),
    // A restored etcd has another object under a version that the cache has seen.
    (Darvaza, 23, &[43, 44, 63, 65, 66, 70]),
    // Two empty listings do not blind a watch for good.
    (Harvester, 76, &[8, 9, 19, 21]),
    (Harvester, 64, &[17, 28, 52, 56, 60, 61]),
    // A partial listing does not either.
    (Harvester, 2115, &[2, 4, 5, 7, 10, 11, 17, 20]),
    // An address takes the name that it was denied, once the Service that shared it has gone.
    (Harvester, 2045, &[2, 3, 12, 36]),
    // An address stays kept under a new Service that is named like the one that asked to keep it.
    (Stackit, 2, &[10, 59, 81]),
    // After an unanswered request, a Service does not take the address that another cluster on the
    // same network has just acquired and not yet tagged.
    (Cloudstack, 120, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 14, 15, 16, 17, 18, 20, 21, 22]),
    // A firewall rule that a listing omits while its Service is deleted does not stay on the kept address.
    (Cloudstack, 243, &[27, 42, 43]),
    (Cloudstack, 1046, &[31, 34, 36, 37]),
    // If every listing omits it, the release of the address takes it along.
    (Cloudstack, 243, &[27, 42, 43, 44]),
    // After a crash, a deletion finds its address before the slow job that tags it has ended.
    (Cloudstack, 255, &[0, 2, 3, 4, 9, 12]),
    (Cloudstack, 290, &[31, 42, 49, 50]),
    // Where tags outlive a release, a crash in the middle of a deletion does not strand the address.
    (Cloudstack, 5109, &[10, 14, 17, 18, 19, 20, 23, 24]),
    // `cleanup` releases an address on which a change that was cut off has left its name twice.
    (Cloudstack, 5145, &[2, 9, 66, 71, 75]),
    // An address with no tag yet may stay if the Service's note of it is lost.
    (Cloudstack, 5084, &[0, 1, 16, 20, 25, 26, 27, 28, 29, 30, 31, 35, 36]),
    // A port that is removed while its rule is being replaced leaves no firewall rule.
    (Cloudstack, 101, &[10, 14, 15, 18]),
    // A Service that was paused from its start holds no named address.
    (Stackit, 190, &[9, 23, 26, 37]),
    // One empty listing of public IPs does not strand a static address.
    (Stackit, 146, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 17, 18, 19, 20, 21, 22, 23, 25, 26, 27, 28, 29, 31, 32, 33, 34]),
    // A restored status does not give a Service the address that is kept under another name.
    (Cloudstack, 186, &[4, 6, 12, 16, 35]),
    (Stackit, 1089, &[15, 20]),
    // A direct read finds the load balancer that a watch's listing left out.
    (Harvester, 10092, &[8, 10, 23, 24, 25, 26, 27, 29, 30, 31, 36, 41]),
    (Harvester, 20040, &[14, 16, 18, 20, 21, 22, 29, 30, 31, 49]),
    (Harvester, 20671, &[9, 11, 15, 17, 21, 22, 23, 24, 25, 26, 28]),
    // What the queued job of an earlier leader does is undone before the drift check.
    (Cloudstack, 20276, &[25, 48, 72, 75, 77, 78, 83]),
    // Another provider's Node does not keep a Service Ready whose machines are all stopped.
    (Cloudstack, 20460, &[16, 19, 23, 24]),
    // A Service with no member is not Ready, even if no plan can be made for it.
    (Cloudstack, 21052, &[16, 24, 27, 33, 38, 53]),
    // A first member does not open a port whose source ranges cannot be enforced.
    (Rancher, 22027, &[45, 55, 58, 69]),
    // A new Service gets the address of its name from one that is deleted before it has a record.
    (Darvaza, 22006, &[0, 1, 6, 15]),
    // One failed listing of security groups does not hold a health check back for minutes.
    (Stackit, 22514, &[3, 10, 27, 28, 61, 62, 63, 64, 66, 67, 68, 111]),
    // A firewall rule whose job has not run does not make its Service Ready.
    (Cloudstack, 22280, &[0, 1, 2, 3, 4, 5, 6, 9, 10, 11, 16, 17]),
    // A Service that a restore of etcd brings back leaves an address that is kept for another.
    (Darvaza, 22378, &[11, 21, 22, 28, 49, 55]),
    // A Service that is denied a name has no say in whether that name's address is kept.
    (Harvester, 22748, &[3, 37, 42]),
    // A Service that is restored from before it kept its address returns there.
    (Harvester, 22614, &[3, 16, 21, 25, 30]),
    // The controller is not silent while one of its writes hangs.
    (Harvester, 22007, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13]),
    // A Service's "false" ends the keeping of an address, once the sharer that kept it has gone.
    (Cloudstack, 10066, &[2, 16, 20, 29]),
    (Darvaza, 10799, &[66, 78, 83, 90]),
    // A sharer that is denied another name still has its say.
    (Darvaza, 10927, &[46, 65, 73, 78, 85]),
    // The controller is not done while one of its reads hangs.
    (Cloudstack, 10066, &[1, 2, 3, 9, 13, 15, 16, 19, 20, 22, 23, 24, 25, 26, 28, 29, 30, 33, 34]),
    // A balancer whose host changes its address while it starts is not Ready at the old one.
    (Rancher, 10526, &[0, 1, 2, 3, 4, 8, 10, 11, 12, 13, 14, 16, 18, 21, 22, 23, 32, 35, 38, 41, 43, 44, 45, 47, 48, 49, 50, 51, 53, 54, 55, 59, 60, 61, 62, 63, 65, 69, 70, 71, 72]),
    // A restored Service follows its name to another address.
    (Darvaza, 11629, &[25, 28, 38, 39, 40, 45, 59, 61]),
    // One empty listing does not hold a health check back until the drift check.
    (Stackit, 10831, &[0, 1, 2, 3, 4, 5, 6, 7, 39, 42, 44, 45, 46, 50, 51, 55, 56, 58, 74]),
    (Stackit, 10988, &[30, 74, 75, 81, 82, 83, 88]),
    // Nor does it leave an address without its name.
    (Stackit, 11603, &[39, 52, 53, 57, 58, 59, 60, 64, 73, 74]),
    // A read that lags for long may bring a host's old address back for a while.
    (Rancher, 11722, &[13, 19, 24, 26, 28, 91, 92, 93]),
    // The metadata service does not vouch for a key of another environment.
    (Rancher, 11057, &[30, 34, 35, 43, 48, 68, 69, 73]),
    // A spare is linked once its old external service has been removed.
    (Rancher, 10544, &[0, 1, 2, 3, 4, 8, 9, 10, 13, 15, 16, 17, 18, 19, 20, 22, 23, 26, 30, 31, 32, 35, 36, 37, 38, 39, 40, 41, 42, 43, 46, 47, 49, 51, 52, 53, 57]),
    // A link that Cattle is still removing is not dropped again, and does not count as a link.
    (Rancher, 30069, &[3, 47, 54, 57, 63, 66]),
    // A Node gets back the NetworkUnavailable condition that a restore of etcd has taken.
    (Cloudstack, 40275, &[11, 18, 20, 31]),
    // A route that an earlier leader's job marks late is deleted before the drift check.
    (Cloudstack, 41169, &[8, 19, 22, 24]),
    (Cloudstack, 42533, &[4, 9, 23, 31]),
    // A Service that an earlier leader left unfinished is not Ready with the members of its late job.
    (Cloudstack, 41519, &[4, 12, 15, 16, 22, 23, 24, 25, 27, 37, 40, 41]),
    // An address keeps a name when a Service takes it back from a hand-over whose job still waits.
    (Cloudstack, 42164, &[2, 8, 22, 28, 30, 31]),
    // A watch that gets a proxy's page is followed by a listing.
    (Darvaza, 41594, &[1, 2, 3, 14, 15, 17, 30, 33, 53, 54, 55, 56, 60, 62, 66]),
    // A restore of etcd undoes the assignments that were made since the backup.
    (Darvaza, 41476, &[45, 47, 52, 63, 78, 85]),
    // A sharer's second address is kept as soon as another Service asks to keep the name.
    (Darvaza, 41284, &[13, 37]),
    // A stale read does not make a Service that arrives at a kept address seem to give it up.
    (Stackit, 41311, &[0, 1, 3, 4, 5, 16, 18, 28, 30, 32, 42, 44, 45, 49]),
    // A deletion outwaits listings that leave its static address out for 10 s.
    (Stackit, 42341, &[34, 64, 65, 68, 70]),
    // A restored Service may return to an address that it had asked to keep with a typo.
    (Harvester, 42800, &[46, 71, 97, 102, 109]),
    // A Service that has dropped a shared address's name stays there when another keeps the address.
    (Darvaza, 54709, &[23, 24, 66, 69, 73, 74]),
    // No address is drawn while the records of the kept ones may be out of date.
    (Darvaza, 54244, &[60, 65, 66, 69, 73, 77, 81, 82]),
    // A sharer stays on its address when listings that had left it out show it again.
    (Harvester, 51446, &[1, 2, 3, 4, 5, 8, 9, 10, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 28, 29, 30, 31, 32, 33, 34, 35, 36, 38, 39, 41, 42, 43, 44, 45, 46, 49, 50]),
    // A controller that is down is not silent because it has finished.
    (Darvaza, 54279, &[29, 30, 35, 40, 41, 52, 53]),
    (Harvester, 51755, &[0, 72, 73]),
    // A Service that is restored from before it had a status is served, though it has left a kept address.
    (Cloudstack, 51688, &[25, 26, 34, 38, 47, 51]),
    (Cloudstack, 52093, &[0, 1, 5, 9, 13, 30, 90]),
    // A paused Service that a restore of etcd has removed no longer shields its load balancer.
    (Cloudstack, 10427, &[10, 48, 49, 57, 68]),
    // A Service that is paused before its load balancer has a port still holds its address.
    (Stackit, 10483, &[0, 1, 2, 3, 4, 5, 7, 8, 10]),
];

#[test]
fn every_regression_passes() {
    let mut failures = Vec::new();
    for &(provider, seed, events) in REGRESSIONS {
        for violation in run(&Script::new(provider, seed), events).unwrap().violations {
            failures.push(format!("{violation}: {}", replay_command(provider, seed, events)));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
