//! The slice of the simulation that runs with every other test.

use std::collections::BTreeSet;

use clap::ValueEnum;

use crate::batch::run_all;
use crate::known::{KNOWN, Known};
use crate::provider::Provider;
use crate::replay_command;
use crate::run::run;
use crate::script::{Feature, Script};

/// A few seeds fail in no unknown way, and one of them gives the same trace on another thread.
fn slice(provider: Provider) {
    let tally = run_all((0..3).map(|seed| Script::new(provider, seed)), 1).unwrap();
    let unknown = Vec::from_iter(tally.failures.iter().filter(|((_, is_known), _)| !is_known));
    assert!(unknown.is_empty(), "{unknown:?}; run `cargo xtask simulate {provider} --seeds 0..3`");
    assert!(tally.fault_count() > 0);

    let script = Script::new(provider, 0);
    let trace = || run(&script, &script.all()[..30]).unwrap().trace;
    let (here, there) = (trace(), std::thread::scope(|it| it.spawn(trace).join().unwrap()));
    for (one, other) in here.in_full().lines().zip(there.in_full().lines()) {
        assert_eq!(one, other, "one seed gave two traces");
    }
    assert_eq!(here.digest(), there.digest());
}

#[test]
fn a_slice_of_cloudstack_passes_and_repeats() {
    slice(Provider::Cloudstack);
}

#[test]
fn a_slice_of_darvaza_passes_and_repeats() {
    slice(Provider::Darvaza);
}

#[test]
fn a_slice_of_harvester_passes_and_repeats() {
    slice(Provider::Harvester);
}

#[test]
fn a_slice_of_rancher_passes_and_repeats() {
    slice(Provider::Rancher);
}

#[test]
fn a_slice_of_stackit_passes_and_repeats() {
    slice(Provider::Stackit);
}

#[test]
fn every_known_failure_still_fails() {
    let mut fixed = Vec::new();
    for Known(provider, kind, needs, seed, events) in KNOWN {
        let script = Script::new(*provider, *seed);
        assert!(
            needs.iter().all(|feature| script.setup.has(*feature)),
            "seed {seed} lacks {needs:?}"
        );
        if !run(&script, events).unwrap().has(*kind) {
            fixed.push(format!("{kind}: {}", replay_command(*provider, *seed, events)));
        }
    }
    assert!(fixed.is_empty(), "if these are fixed, delete their rows in known.rs: {fixed:#?}");
}

#[test]
fn another_seed_or_another_event_gives_another_trace() {
    let digest = |seed, kept: &[usize]| {
        run(&Script::new(Provider::Darvaza, seed), kept).unwrap().trace.digest()
    };
    assert_eq!(BTreeSet::from([digest(0, &[]), digest(1, &[]), digest(0, &[2])]).len(), 3);
}

#[test]
fn any_two_features_meet_on_some_seeds_and_not_on_all() {
    let setups = Vec::from_iter((0..200).map(|seed| Script::new(Provider::Cloudstack, seed).setup));
    for &one in Feature::value_variants() {
        for &other in Feature::value_variants() {
            let meetings = setups.iter().filter(|setup| setup.has(one) && setup.has(other)).count();
            assert!((1..setups.len()).contains(&meetings), "{one:?} and {other:?}: {meetings}");
        }
    }
}
