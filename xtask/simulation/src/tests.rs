//! The slice of the simulation that runs with every other test.

use std::collections::BTreeSet;

use clap::ValueEnum;

use crate::batch::run_all;
use crate::provider::Provider;
use crate::run::run;
use crate::script::{Feature, Script};

/// A few seeds pass, and one of them gives the same trace on another thread.
fn slice(provider: Provider) {
    let tally = run_all((0..3).map(|seed| Script::new(provider, seed)), 1).unwrap();
    let failed = &tally.failures;
    assert!(failed.is_empty(), "{failed:?}; run `cargo xtask simulate {provider} --seeds 0..3`");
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
