//! Affinity and source ranges, which Cattle takes only as lines of a balancer's custom `haproxy.cfg`.
//!
//! An operator may write in that text too. Each of our lines ends in a comment, and no other is changed.

use crate::load_balancer::spec::{Port, Spec};

/// Cattle holds this comment, so it never changes.
const COMMENT: &str = " # ccm.k8s.rs";
const DEFAULTS: &str = "defaults";
/// The balancer's image starts a new section at each of these words.
const SECTIONS: [&str; 8] =
    ["global", DEFAULTS, "frontend", "backend", "listen", "userlist", "peers", "mailers"];

/// A section's header, and our lines in it.
type Section = (String, Vec<String>);

/// The text that gives `ports` what the Service asks for, or `None` if `present` does so already.
pub fn revise(present: &str, spec: &Spec, ports: &[Port]) -> Option<String> {
    let (mut lines, ours) = split(present);
    let affinity = spec.is_sticky.then(|| (DEFAULTS.to_owned(), vec!["balance source".to_owned()]));
    let mut wanted = Vec::from_iter(affinity);
    match filter(spec) {
        None => wanted.extend(ours.iter().filter(|(header, _)| header != DEFAULTS).cloned()),
        Some(filter) if filter.is_empty() => {}
        // The image names each frontend after its port.
        Some(filter) => {
            let mut numbers = Vec::from_iter(ports.iter().map(|it| it.port));
            numbers.sort_unstable();
            wanted.extend(numbers.iter().map(|it| (format!("frontend {it}"), filter.clone())));
        }
    }
    if wanted == ours {
        return None;
    }
    // Ours go last, so that an operator's lines that have no header stay out of our sections.
    for (header, directives) in wanted {
        lines.push(header);
        lines.extend(directives.iter().map(|it| format!("    {it}{COMMENT}")));
    }
    Some(lines.join("\n"))
}

/// The lines that keep strangers out of a frontend, or `None` if the ranges cannot be read.
fn filter(spec: &Spec) -> Option<Vec<String>> {
    let ranges = spec.ranges.as_ref()?;
    // A host's address is IPv4, and HAProxy would let `::/0` match IPv4 clients too.
    let v4 = Vec::from_iter(ranges.iter().filter(|range| range.addr().is_ipv4()));
    Some(if ranges.is_empty() || v4.iter().any(|range| range.prefix_len() == 0) {
        Vec::new()
    } else if v4.is_empty() {
        vec!["tcp-request connection reject".to_owned()]
    } else {
        // HAProxy allows 64 words in a line, so each range has a line of its own.
        let acl = v4.iter().map(|range| format!("acl ccm_source_ranges src {}", range.trunc()));
        acl.chain(["tcp-request connection reject unless ccm_source_ranges".to_owned()]).collect()
    })
}

/// The operator's lines, and our sections. A header is ours if only our lines follow it.
fn split(text: &str) -> (Vec<String>, Vec<Section>) {
    let is_header = |line: &str| {
        let word = line.split_whitespace().next().unwrap_or_default();
        SECTIONS.iter().any(|it| it.eq_ignore_ascii_case(word))
    };
    let (lines, mut theirs, mut ours) = (Vec::from_iter(text.lines()), Vec::new(), Vec::new());
    for section in lines.chunk_by(|_, next| !is_header(next)) {
        let directive = |line: &str| Some(line.trim().strip_suffix(COMMENT)?.to_owned());
        let directives = Vec::from_iter(section.iter().filter_map(|line| directive(line)));
        let mut rest = Vec::from_iter(section.iter().filter(|line| directive(line).is_none()));
        if !directives.is_empty() {
            ours.push((section[0].trim().to_owned(), directives));
            if rest.iter().all(|line| is_header(line) || line.trim().is_empty()) {
                rest.clear();
            }
        }
        theirs.extend(rest.into_iter().map(|line| (*line).to_owned()));
    }
    (theirs, ours)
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
        let ranges = Some(ranges.iter().map(|it| it.parse().unwrap()).collect());
        Spec { is_sticky, ranges, ..Spec::default() }
    }

    #[test]
    fn ranges_become_a_filter_for_ipv4_clients() {
        let text = |ranges| revise("", &spec(false, ranges), &[WEB]);
        assert_eq!(text(&["192.0.2.7/24", "::/0"]).unwrap(), OFFICE);
        let closed = "frontend 80\n    tcp-request connection reject # ccm.k8s.rs";
        assert_eq!(text(&["::/0"]).unwrap(), closed);
        assert_eq!([text(&[]), text(&["192.0.2.0/24", "0.0.0.0/0"])], [None, None]);
    }

    #[test]
    fn ranges_that_cannot_be_read_leave_the_filter_as_it_is() {
        let unread = Spec { ranges: None, ..spec(true, &[]) };
        let sticky = format!("defaults\n    balance source # ccm.k8s.rs\n{OFFICE}");
        assert_eq!(revise(OFFICE, &unread, &[WEB]), Some(sticky));
    }

    #[test]
    fn a_text_that_an_editor_has_saved_needs_no_write() {
        let saved = format!("{}\r\n\r\n", OFFICE.replace("\n    ", " \r\n\t"));
        assert_eq!(revise(&saved, &spec(false, &["192.0.2.0/24"]), &[WEB]), None);
    }

    #[test]
    fn a_line_that_an_operator_adds_to_our_section_keeps_its_header() {
        let edited = format!("{OFFICE}\n  maxconn 5");
        let text = revise(&edited, &spec(false, &[]), &[WEB]);
        assert_eq!(text.unwrap(), "frontend 80\n  maxconn 5");
    }

    fn any_spec() -> impl Strategy<Value = Spec> {
        let ranges = prop::sample::subsequence(vec!["10.0.0.0/8", "192.0.2.0/24", "::/0"], 0..=3);
        (any::<bool>(), ranges).prop_map(|(is_sticky, ranges)| spec(is_sticky, &ranges))
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn one_revision_is_enough_and_the_operators_text_comes_back_whole(
            theirs in prop::collection::vec("defaults|frontend 80|BACKEND a|  maxconn 5|# a note", 0..6),
            specs in prop::collection::vec(any_spec(), 1..4),
        ) {
            let (ports, mut text) = ([Port { port: 443, ..WEB }, WEB], theirs.join("\n"));
            for spec in specs.iter().chain([&spec(false, &[])]) {
                text = revise(&text, spec, &ports).unwrap_or(text);
                prop_assert_eq!(revise(&text, spec, &[ports[1], ports[0]]), None);
            }
            prop_assert_eq!(text, theirs.join("\n"));
        }
    }
}
