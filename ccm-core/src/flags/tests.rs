use proptest::prelude::*;

use super::*;
use crate::{Profile, Result};

fn parse(line: &str) -> Result<(Flags, Vec<String>)> {
    let arguments: Vec<&str> = line.split(' ').collect();
    parser::parse(&sections(&Profile::default(), &[])?, &arguments)
}

fn flags(line: &str) -> Flags {
    let (flags, words) = parse(line).unwrap();
    assert_eq!(words, [""; 0], "{line}");
    flags
}

#[test]
fn syntax_is_pflags() {
    for line in ["-v=4", "-v 4", "-v4", "--v=4", "--v 4", "--v=1 --v=4", "--v=0x4", "  --v 4 "] {
        assert_eq!(flags(line).integer("v"), 4, "{line}");
    }
    assert!(
        !flags("--leader_elect=F").boolean("leader-elect")
            && flags("--leader-elect=0 --leader-elect").boolean("leader-elect")
    );
    assert_eq!(parse("--leader-elect false").unwrap().1, ["false"]);
    assert_eq!(flags("--cluster-name --a_b").text("cluster-name"), "--a_b");
    assert_eq!(flags("--cluster_name=a_b=c").text("cluster-name"), "a_b=c");
    assert_eq!(flags("--cluster-name ").text("cluster-name"), "");
    assert_eq!(parse("--cluster-name x plan -o json").unwrap().1, ["plan"]);
}

#[test]
fn the_first_use_of_a_list_replaces_its_default_and_later_ones_append() {
    assert_eq!(
        flags("--controllers -route --controllers=a,\"b,\"\"c\"").list("controllers"),
        ["-route", "a", "b,\"c"]
    );
    assert!(
        flags("--authorization-always-allow-paths=")
            .list("authorization-always-allow-paths")
            .is_empty()
    );
}

#[test]
fn an_error_names_the_flag_the_cause_and_the_remedy() {
    for (line, expected) in [
        ("--cluster-nam=x", "unknown flag --cluster-nam; did you mean --cluster-name?"),
        ("--zzz", "unknown flag --zzz; --help-all lists every flag"),
        (
            "--drift-check-period=5",
            "--drift-check-period: \"5\" is not a duration; write one such as 30s or 1h30m",
        ),
        ("--profiling=yes", "--profiling: \"yes\" is not a boolean; write true or false"),
        ("--concurrent-node-syncs=two", "--concurrent-node-syncs: write a whole number"),
        ("--controllers=\"a", "--controllers: a quote is not closed"),
        ("--kubeconfig", "--kubeconfig <TEXT> needs a value; write it as --name=value"),
    ] {
        assert_eq!(parse(line).unwrap_err().to_string(), expected);
    }
}

#[test]
fn real_deployments_command_lines_are_accepted() {
    const ALL: &str = "cloud-node cloud-node-lifecycle service route";
    let stackit = "--controllers=service-lb-controller --concurrent-service-syncs=3 --webhook-secure-port=0 \
        --leader-elect-resource-name=stackit-cloud-controller-manager --authorization-always-allow-paths=/metrics";
    let gardener = format!(
        "{stackit} --kubeconfig=/k --authentication-kubeconfig=/k --authorization-kubeconfig=/k \
        --use-service-account-credentials --route-reconciliation-period=30s --metrics-address=:9090 --feature-gates=A=true,B=false"
    );
    let openstack = "--controllers=*,-service --secure-port=10258 --tls-cert-file=/c --tls-private-key-file=/k --v=2 \
        --tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA";
    let rke2 = "--allocate-node-cidrs=true --bind-address=127.0.0.1 --configure-cloud-routes=false --controllers=*,-route \
        --node-status-update-frequency=1m0s --profiling=false";
    let hetzner = "--allow-untagged-cloud --leader-elect=false \
        --feature-gates=CloudControllerManagerWatchBasedRoutesReconciliation=true";
    for (line, expected) in [
        ("--cloud-config=/etc/kubernetes/cloud-config --cluster-name=guest", ALL),
        ("--leader-elect=true --logtostderr --stderrthreshold=INFO", ALL),
        (stackit, "service"),
        (&gardener, "service"),
        (openstack, "cloud-node cloud-node-lifecycle route"),
        (rke2, "cloud-node cloud-node-lifecycle service"),
        (hetzner, ALL),
    ] {
        assert_eq!(enabled(line).unwrap(), expected, "{line}");
    }
    assert_eq!(flags(rke2).ignored().collect::<Vec<_>>(), ["allocate-node-cidrs", "profiling"]);
}

/// Upstream accepts no workers at all, and then does nothing.
#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    for line in [
        "--concurrent-node-syncs=0",
        "--concurrent-service-syncs=-1",
        "--cloud-provider=external",
        "--controllers=*,-nothing",
        "--feature-gates=Bare",
        "--ignore-classless-services",
        "--leader-elect-resource-lock=endpoints",
        "--leader-elect-lease-duration=10s",
        "--leader-elect-retry-period=9s",
    ] {
        let error = enabled(line).unwrap_err().to_string();
        assert!(error.contains(line.split('=').next().unwrap()), "{line}: {error}");
    }
    assert!(enabled("--leader-elect=false --leader-elect-resource-lock=endpoints").is_ok());
}

/// Everything that reads flags at start, ending in the controllers that would run.
fn enabled(line: &str) -> Result<String> {
    let flags = flags(line);
    crate::serving::Options::from_flags(&flags)?;
    crate::election::Settings::from_flags(&flags)?;
    crate::app::invocation::validate(&flags, &Profile::new("ours", "Ours"))?;
    let controllers =
        crate::controllers::registry::Registry::built_in().select(flags.list("controllers"))?;
    Ok(controllers.iter().map(crate::Controller::short_name).collect::<Vec<_>>().join(" "))
}

#[test]
fn the_short_help_is_short() {
    let sections = sections(&Profile::default(), &[]).unwrap();
    let (short, long) = (parser::help(&sections, false), parser::help(&sections, true));
    assert!(
        short.lines().count() < 60
            && short.contains("Leader election:")
            && !short.contains("--vmodule"),
        "{short}"
    );
    assert!(long.contains("--vmodule"));
}

#[test]
fn a_provider_cannot_shadow_a_flag_or_preset_one_that_is_not_there() {
    assert!(
        sections(&Profile::default().with_flags(&[Flag::text("master", "", "")]), &[]).is_err()
    );
    assert!(sections(&Profile::default().with_default("mastre", ""), &[]).is_err());
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn no_command_line_panics(index in any::<prop::sample::Index>(), value in "[-0-9.,\"xeµhms]{0,24}|.{0,8}", word in "-{0,2}.{0,6}") {
        let all: Vec<Flag> = sections(&Profile::default(), &[]).unwrap().into_iter().flat_map(|section| section.flags).collect();
        let flag = format!("--{}={}", index.get(&all).name, value.replace(' ', ""));
        for result in [parse(&flag).and_then(|_| enabled(&flag)).map(drop), parse(&word).map(drop)] {
            prop_assert!(result.is_ok() || result.is_err_and(|error| error.kind() == crate::ErrorKind::Invalid));
        }
    }
}
