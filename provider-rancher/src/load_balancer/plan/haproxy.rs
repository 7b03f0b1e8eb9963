//! Affinity and source ranges, which Cattle takes only as lines of a balancer's custom `haproxy.cfg`.
//!
//! An operator may write in that text too, so each of our directives ends in a comment.

use std::collections::{BTreeMap, BTreeSet};

use crate::load_balancer::ranges::Ranges;
use crate::load_balancer::spec::{Port, Spec};

// Cattle holds these four, so they never change.
const COMMENT: &str = "# ccm.k8s.rs";
const ACL: &str = "ccm_source_ranges";
const REJECT: &str = "tcp-request connection reject";
const STICKY: &str = "balance source";

const DEFAULTS: &str = "defaults";
/// The balancer's image starts a new section at each of these words.
const SECTIONS: [&str; 8] =
    ["global", DEFAULTS, "frontend", "backend", "listen", "userlist", "peers", "mailers"];

/// How the text must change to give the ports what the Service asks for.
#[derive(Debug, Default)]
pub struct Revision {
    /// It is `None` if the present text is right.
    pub text: Option<String>,
    /// What the new text does, for a plan's step.
    pub changes: BTreeSet<String>,
    /// Whether the new text admits a client that the present one keeps out.
    pub widens: bool,
    /// Whether the Service asks for wider ranges than the text may get.
    pub is_held_back: bool,
}

impl Revision {
    pub fn new(present: &str, spec: &Spec, ports: &[Port], may_widen: bool) -> Self {
        let (Config { theirs, ours }, mut revision) = (Config::read(present), Self::default());
        let directives = |header: &str| ours.get(header).map_or(&[][..], Vec::as_slice);
        // Ours go last, so that an operator's `balance` in the defaults cannot override ours.
        let mut lines = Vec::from_iter(theirs.into_iter().map(str::to_owned));
        let mut add = |header: String, directives: Vec<String>| {
            lines.extend((!directives.is_empty()).then_some(header));
            lines.extend(directives.iter().map(|it| format!("    {it} {COMMENT}")));
        };
        add(DEFAULTS.to_owned(), Vec::from_iter(spec.is_sticky.then(|| STICKY.to_owned())));
        if spec.is_sticky != directives(DEFAULTS).contains(&STICKY) {
            let state = if spec.is_sticky { "on" } else { "off" };
            revision.changes.insert(format!("turn session affinity {state}"));
        }
        for port in BTreeSet::from_iter(ports.iter().map(|it| it.port)) {
            // The image names each frontend after its port.
            let header = format!("frontend {port}");
            let old = admitted(directives(&header));
            let is_held_back = !may_widen && !old.covers(&spec.ranges);
            let new = if is_held_back { &old.intersection(&spec.ranges) } else { &spec.ranges };
            revision.is_held_back |= is_held_back;
            revision.widens |= !old.covers(new);
            revision.changes.extend((old != *new).then(|| format!("admit {new}")));
            add(header, filter(new));
        }
        let text = lines.join("\n");
        revision.text = words(&text).ne(words(present)).then_some(text);
        revision
    }
}

/// The text as HAProxy reads it, whatever an editor has done to its spaces.
fn words(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| Vec::from_iter(line.split_whitespace())).filter(|it| !it.is_empty())
}

/// The directives that keep other clients out of a frontend.
fn filter(ranges: &Ranges) -> Vec<String> {
    if ranges.is_everyone() {
        Vec::new()
    } else if ranges.is_nobody() {
        vec![REJECT.to_owned()]
    } else {
        // HAProxy allows 64 words in a line, so each range has a line of its own.
        let acl = ranges.iter().map(|range| format!("acl {ACL} src {range}"));
        acl.chain([format!("{REJECT} unless {ACL}")]).collect()
    }
}

/// The reverse of [`filter`].
fn admitted(directives: &[&str]) -> Ranges {
    if !directives.iter().any(|it| it.starts_with(REJECT)) {
        return Ranges::default();
    }
    directives.iter().filter_map(|it| it.split_whitespace().last()?.parse().ok()).collect()
}

#[derive(Default)]
struct Config<'a> {
    /// The operator's lines, as they are.
    theirs: Vec<&'a str>,
    /// Our directives, by the header of their section.
    ours: BTreeMap<&'a str, Vec<&'a str>>,
}

impl<'a> Config<'a> {
    fn read(text: &'a str) -> Self {
        let (lines, mut config) = (Vec::from_iter(text.split_terminator('\n')), Self::default());
        for section in lines.chunk_by(|_, next| !is_header(next)) {
            let (ours, rest): (Vec<&str>, Vec<&str>) = section.iter().partition(|it| is_ours(it));
            // A header goes with our directives, unless the operator has written in its section.
            let is_bare = |it: &&str| it.trim().is_empty() || (is_header(it) && !it.contains('#'));
            if ours.is_empty() || !rest.iter().all(is_bare) {
                config.theirs.extend(rest);
            }
            let directives = config.ours.entry(uncommented(section[0])).or_default();
            directives.extend(ours.into_iter().map(uncommented));
        }
        config
    }
}

fn uncommented(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim()
}

fn is_header(line: &str) -> bool {
    let word = line.split_whitespace().next().unwrap_or_default();
    SECTIONS.iter().any(|it| it.eq_ignore_ascii_case(word))
}

/// HAProxy joins the lines of one ACL, so a line of that name is ours even without the comment.
fn is_ours(line: &str) -> bool {
    let directive = uncommented(line);
    let is_marked = line.contains(COMMENT) && !directive.is_empty() && !is_header(line);
    is_marked || directive.split_whitespace().take(2).eq(["acl", ACL])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WEB: Port = Port { port: 80, node_port: 30080 };
    const OFFICE: &str = "frontend 80
    acl ccm_source_ranges src 192.0.2.0/24 # ccm.k8s.rs
    tcp-request connection reject unless ccm_source_ranges # ccm.k8s.rs";

    fn spec(is_sticky: bool, ranges: &[&str]) -> Spec {
        let ranges = Vec::from_iter(ranges.iter().map(|it| it.parse().unwrap()));
        Spec { is_sticky, ranges: Ranges::of_service(&ranges), ..Spec::default() }
    }

    fn revised(present: &str, ranges: &[&str]) -> Option<String> {
        Revision::new(present, &spec(false, ranges), &[WEB], true).text
    }

    #[test]
    fn ranges_become_a_filter_for_ipv4_clients() {
        assert_eq!(revised("", &["192.0.2.7/24", "::/0"]).unwrap(), OFFICE);
        let closed = "frontend 80\n    tcp-request connection reject # ccm.k8s.rs";
        assert_eq!(revised("", &["::/0"]).unwrap(), closed);
        assert_eq!([revised("", &[]), revised("", &["192.0.2.0/24", "0.0.0.0/0"])], [None, None]);
    }

    #[test]
    fn a_revision_says_what_it_does() {
        for (spec, changes, widens) in [
            (spec(false, &[]), "admit everyone", true),
            (spec(false, &["::/0"]), "admit nobody", false),
            (
                spec(true, &["192.0.2.0/25"]),
                "admit only 192.0.2.0/25; turn session affinity on",
                false,
            ),
        ] {
            let revision = Revision::new(OFFICE, &spec, &[WEB], true);
            assert_eq!(Vec::from_iter(revision.changes).join("; "), changes);
            assert_eq!(revision.widens, widens, "{changes}");
        }
    }

    #[test]
    fn a_text_that_an_editor_has_saved_needs_no_write() {
        let saved = format!("{}\r\n\r\n", OFFICE.replace("\n    ", " \r\n\t"));
        assert_eq!(revised(&saved, &["192.0.2.0/24"]), None);
    }

    #[test]
    fn what_an_operator_writes_in_our_section_keeps_its_header() {
        let added = format!("{OFFICE}\n  maxconn 5");
        assert_eq!(revised(&added, &[]).unwrap(), "frontend 80\n  maxconn 5");
        let noted = OFFICE.replace("frontend 80", "frontend 80 # OPS-12");
        assert_eq!(revised(&noted, &[]).unwrap(), "frontend 80 # OPS-12");
    }

    #[test]
    fn an_edited_or_added_line_of_our_acl_does_not_stay() {
        for line in ["10.0.0.0/8", "10.0.0.0/8 # ccm.k8s.rs office"] {
            let widened = format!("{OFFICE}\n  acl ccm_source_ranges src {line}");
            assert_eq!(revised(&widened, &["192.0.2.0/24"]).unwrap(), OFFICE);
        }
    }

    #[test]
    fn our_balance_comes_after_an_operators() {
        let (ours, theirs) =
            ("defaults\n    balance source # ccm.k8s.rs", "defaults\n balance first");
        let revision = Revision::new(&format!("{ours}\n{theirs}"), &spec(true, &[]), &[WEB], true);
        assert_eq!(revision.text, Some(format!("{theirs}\n{ours}")));
    }

    fn any_spec() -> impl Strategy<Value = Spec> {
        let all = vec!["10.0.0.0/8", "10.1.0.0/16", "192.0.2.0/24", "::/0"];
        let ranges = prop::sample::subsequence(all, 0..=3);
        (any::<bool>(), ranges).prop_map(|(is_sticky, ranges)| spec(is_sticky, &ranges))
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn one_revision_is_enough_and_the_operators_text_comes_back_whole(
            theirs in prop::collection::vec("(defaults|frontend 80|BACKEND a|  maxconn 5|# ccm.k8s.rs)\r?", 0..6),
            steps in prop::collection::vec((any_spec(), any::<bool>()), 1..5),
        ) {
            let (ports, mut text) = ([Port { port: 443, ..WEB }, WEB], theirs.join("\n"));
            let now = |text: &str| Config::read(text).ours.get("frontend 80").map(|it| admitted(it));
            for (spec, may_widen) in steps.iter().chain([&(spec(false, &[]), true)]) {
                let before = now(&text).unwrap_or_default();
                text = Revision::new(&text, spec, &ports, *may_widen).text.unwrap_or(text);
                let after = now(&text).unwrap_or_default();
                prop_assert!(spec.ranges.covers(&after) && (*may_widen || before.covers(&after)));
                let again = Revision::new(&text, spec, &[ports[1], ports[0]], *may_widen);
                prop_assert_eq!(again.text, None);
            }
            prop_assert_eq!(text, theirs.join("\n"));
        }
    }
}
