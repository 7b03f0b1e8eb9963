//! Reads the server's responses: the wrapper, errors, pages and jobs.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use ccm_core::{Error, ErrorKind, Result, excerpt};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::types::Listed;

const ROLE_REMEDY: &str = "allow the command in the role of the key's account";
/// A VPC that is not in conserve mode takes no new rule on an address that has a firewall rule.
pub const CONSERVE_REMEDY: &str = "delete the address's firewall rules by hand; the controller then opens the Service's ports again";

/// An error, as a response or as the result of a job.
#[derive(Deserialize)]
struct Refusal {
    errorcode: u16,
    #[serde(default)]
    errortext: String,
}

/// What only the server's text tells of an error. That text is read in [`Refusal::into_error`] alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The key's role lacks the command, whatever it acts on.
    OutsideRole,
    /// The server never had the entity in the parameter `id`, or keeps no record of it.
    UnknownId,
    /// What was to be created is there already.
    Exists,
    /// The ACL list is a built-in one, which takes no items.
    DefaultAcl,
}

impl Cause {
    pub fn of(error: &Error) -> Option<Self> {
        std::error::Error::source(error)?.downcast_ref().copied()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Cause {}

impl Refusal {
    fn into_error(self, command: &str) -> Error {
        let (code, text) = (self.errorcode, excerpt(&self.errortext));
        let error = Error::from_status(code, &text);
        match code {
            // One form of a role's refusal differs from that of a wrong key only by naming the command.
            401 if text.contains(command) => {
                error.remedy(ROLE_REMEDY).with_source(Cause::OutsideRole)
            }
            401 => error.remedy(
                "check api-key and secret-key, that the user is enabled, and this machine's clock",
            ),
            432 if text.contains("in project") => error
                .with_kind(ErrorKind::Denied)
                .remedy("make the key's account a member of the project, in a role that allows the command")
                .with_source(Cause::OutsideRole),
            432 => error
                .with_kind(ErrorKind::Denied)
                .remedy(ROLE_REMEDY)
                .with_source(Cause::OutsideRole),
            531 => error
                .with_kind(ErrorKind::Denied)
                .remedy("check project-id, and that the key's account owns the nodes"),
            431 if text.contains("Invalid parameter projectid ") => {
                error.with_kind(ErrorKind::Invalid).remedy("check project-id in the cloud-config")
            }
            532 => error.remedy(
                "raise the limit of the account or project, or release an unused public address",
            ),
            533 if command == "createLoadBalancer" => {
                error.remedy("that address of the tier is taken, or the tier has no free one")
            }
            533 => error.remedy(
                "the zone's pool of public addresses is full: release one, or have a range added",
            ),
            431 if text.contains("Invalid parameter id value=")
                && text.contains("entity does not exist") =>
            {
                error.with_source(Cause::UnknownId)
            }
            431 if text.contains("Default ACL") => error.with_source(Cause::DefaultAcl),
            537 if text.contains("conserve mode") => error.remedy(CONSERVE_REMEDY),
            _ if text.contains("provider cannot support this rule") => error
                .with_kind(ErrorKind::Invalid)
                .remedy("the virtual router balances neither UDP nor its statistics port, 8081"),
            _ if text.contains("already") => error.with_source(Cause::Exists),
            _ => error,
        }
    }
}

/// Whether the key is good, but may not make this call.
pub fn is_forbidden(error: &Error) -> bool {
    error.status() == Some(531) || Cause::of(error) == Some(Cause::OutsideRole)
}

/// Whether the server turned a call down before it did anything. After any other failure, a write
/// may have taken effect.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.status(), Some(401 | 429..=432 | 531..=533 | 535 | 537))
}

/// The pause that a throttled response asks for: `please retry after [514] ms`.
pub fn pause(body: &[u8]) -> Option<Duration> {
    let (_, rest) = str::from_utf8(body).ok()?.split_once("retry after [")?;
    rest.split_once("] ms")?.0.parse().ok().map(Duration::from_millis)
}

/// The one value inside a response, whatever its name.
pub fn unwrap<'a>(command: &str, status: u16, body: &'a [u8]) -> Result<&'a RawValue> {
    let mut wrapper: Fields<'_> = serde_json::from_slice(body).unwrap_or_default();
    let value = wrapper.pop_first().map(|(_, value)| value);
    let value = value.filter(|value| wrapper.is_empty() && value.get().starts_with('{'));
    if let Some(refusal) = value.and_then(|value| parse::<Refusal>(value).ok()) {
        return Err(refusal.into_error(command));
    }
    // The body is not quoted: a proxy's error page may repeat the URL, and so its signature.
    value.filter(|_| status == 200).ok_or_else(|| {
        Error::from_status(status, "the response is not CloudStack's")
            .remedy("check api-url, which usually ends in /client/api, and any proxy")
    })
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T> {
    serde_json::from_str(value.get()).map_err(unexpected)
}

fn unexpected(why: impl fmt::Display) -> Error {
    Error::transient(format!("unexpected response: {}", excerpt(&why.to_string())))
}

/// One page of a listing.
pub struct Page<T> {
    /// The total over all pages.
    pub count: usize,
    pub items: Vec<T>,
}

impl<T: Listed> Page<T> {
    pub fn read(value: &RawValue) -> Result<Self> {
        let mut fields: Fields<'_> = parse(value)?;
        let count = fields.remove("count").map_or(Ok(0), parse)?;
        let items: Vec<T> = match fields.get(T::KEY) {
            Some(items) => parse(items)?,
            None if fields.is_empty() => Vec::new(),
            // An empty listing can delete a Node, so nothing else may pass for one.
            None => return Err(unexpected(format_args!("it has no list {}", T::KEY))),
        };
        if items.iter().any(|item| item.id().is_empty()) {
            return Err(unexpected("an item has no id"));
        }
        Ok(Self { count, items })
    }
}

/// What a command responds when it has queued a job.
#[derive(Debug, Deserialize)]
pub struct Queued {
    #[serde(rename = "jobid")]
    pub job: String,
    /// The entity that a creating command has already recorded.
    #[serde(default)]
    pub id: String,
}

/// A job, which the server remembers for a day after its end.
#[derive(Debug)]
pub struct Job {
    /// `None` while it runs.
    pub result: Option<Result<()>>,
    /// The id of the entity that it works on.
    pub entity: Option<String>,
    pub created: Option<Timestamp>,
}

impl Job {
    pub fn read(value: &RawValue) -> Result<Self> {
        #[derive(Deserialize)]
        struct Wire<'a> {
            jobstatus: u8,
            #[serde(borrow)]
            jobresult: Option<&'a RawValue>,
            jobinstanceid: Option<String>,
            created: Option<String>,
        }
        #[derive(Deserialize)]
        struct Status {
            success: bool,
        }
        let Wire { jobstatus, jobresult, jobinstanceid, created } = parse(value)?;
        let result = jobresult.unwrap_or(RawValue::NULL);
        let is_unsuccessful = || parse(result).is_ok_and(|Status { success }| !success);
        let result = match jobstatus {
            0 => None,
            1 if !is_unsuccessful() => Some(Ok(())),
            _ => Some(Err(match parse::<Refusal>(result) {
                Ok(refusal) => refusal.into_error("queryAsyncJobResult"),
                Err(_) => Error::transient(format!("the job failed: {}", excerpt(result.get()))),
            })),
        };
        Ok(Self { result, entity: jobinstanceid, created: created.and_then(|at| at.parse().ok()) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::{Address, FirewallRule, Network, Rule, Version, Vm};

    fn page<T: Listed>(body: &str) -> Result<Page<T>> {
        Page::read(unwrap("listZones", 200, body.as_bytes())?)
    }

    fn refusal(code: u16, text: &str) -> Error {
        let body =
            format!(r#"{{"xresponse":{{"uuidList":[],"errorcode":{code},"errortext":"{text}"}}}}"#);
        unwrap("listZones", code, body.as_bytes()).unwrap_err()
    }

    fn job(fields: &str) -> Option<Result<()>> {
        let body = format!(r#"{{"queryasyncjobresultresponse":{{{fields}}}}}"#);
        Job::read(unwrap("listZones", 200, body.as_bytes()).unwrap()).unwrap().result
    }

    #[test]
    fn only_cloudstacks_own_empty_listing_is_empty() {
        assert!(page::<Vm>(r#"{"anyname":{}}"#).unwrap().items.is_empty());
        assert_eq!(page::<Vm>(r#"{"r":{"count":7}}"#).unwrap().count, 7);
        for body in [
            "",
            "{}",
            "<html>",
            "[{}]",
            r#"{"r":null}"#,
            r#"{"r":{"virtualmachine":{}}}"#,
            r#"{"a":{},"b":{}}"#,
            r#"{"r":{"message":"no"}}"#,
            r#"{"r":{"virtualmachine":[{}]}}"#,
        ] {
            assert!(page::<Vm>(body).is_err(), "{body}");
        }
        assert!(unwrap("listZones", 404, br#"{"r":{}}"#).is_err());
    }

    #[test]
    fn ports_are_numbers_text_or_absent() {
        let body = r#"{"r":{"firewallrule":[{"id":"a","startport":80},{"id":"b","startport":"81"},{"id":"c"}]}}"#;
        let ports: Vec<_> =
            page::<FirewallRule>(body).unwrap().items.iter().map(|rule| rule.start_port).collect();
        assert_eq!(ports, [80, 81, 0]);
    }

    #[test]
    fn errors_carry_status_kind_and_remedy() {
        for (code, text, kind, remedy) in [
            (401, "unable to verify user credentials", ErrorKind::Denied, "secret-key"),
            (432, "The API [x] does not exist", ErrorKind::Denied, "role"),
            (431, "Invalid parameter projectid value=x", ErrorKind::Invalid, "project-id"),
            (532, "limit", ErrorKind::Transient, "raise the limit"),
            (533, "capacity", ErrorKind::Transient, "pool"),
            (429, "retry after [5] ms", ErrorKind::Throttled, "retry"),
        ] {
            let error = refusal(code, text);
            assert_eq!(
                (error.status(), error.kind(), is_refusal(&error)),
                (Some(code), kind, true)
            );
            assert!(error.to_string().contains(remedy), "{error}");
        }
        assert!(!is_refusal(&refusal(530, "internal error")));
    }

    #[test]
    fn only_an_unknown_id_means_absent() {
        let about = |name| {
            refusal(
                431,
                &format!(
                    "Invalid parameter {name} value=x due to incorrect long value format, or entity does not exist"
                ),
            )
        };
        assert_eq!(Cause::of(&about("id").context("listing")), Some(Cause::UnknownId));
        assert_eq!(Cause::of(&about("projectid")), None);
    }

    #[test]
    fn a_job_runs_succeeds_or_fails() {
        assert_eq!(job(r#""jobstatus":0"#), None);
        assert!(matches!(job(r#""jobstatus":1,"jobresult":{"success":true}"#), Some(Ok(()))));
        assert!(matches!(job(r#""jobstatus":1,"jobresult":{"success":false}"#), Some(Err(_))));
        assert!(matches!(
            job(r#""jobstatus":2,"jobresulttype":"text","jobresult":"no""#),
            Some(Err(_))
        ));
        let failed = job(r#""jobstatus":2,"jobresult":{"errorcode":431,"errortext":"no"}"#);
        assert!(matches!(failed, Some(Err(error)) if error.status() == Some(431)));
    }

    #[test]
    fn versions_keep_three_numbers() {
        for text in ["4.17.1.0", "4.17.1.0-SNAPSHOT", "4.17.1-vendor"] {
            assert_eq!(text.parse(), Ok(Version(4, 17, 1)));
        }
        assert_eq!("4.22".parse(), Ok(Version(4, 22, 0)));
        assert!("invalid.version.string".parse::<Version>().is_err());
    }

    #[test]
    fn dates_are_read_with_their_offset() {
        let address =
            Address { allocated: Some("2021-10-02T23:20:07+0530".into()), ..Address::default() };
        assert_eq!(address.allocated_at(), "2021-10-02T17:50:07Z".parse().ok());
    }

    /// Responses recorded on real servers are checked too when `CCM_SPECS_DIR` holds them.
    #[test]
    fn vms_and_networks_read_as_servers_send_them() {
        let mut samples = vec![(
            r#"{"r":{"count":1,"virtualmachine":[{"id":"v","cpunumber":1,"nic":[{"ipaddress":"10.1.1.62"}]}]}}"#.to_owned(),
            r#"{"r":{"count":1,"network":[{"id":"n","service":[{"name":"Lb","capability":[]},{"name":"Firewall"}]}]}}"#.to_owned(),
        )];
        if let Ok(dir) = std::env::var("CCM_SPECS_DIR") {
            let recorded = |name| {
                std::fs::read_to_string(format!("{dir}/cloudstack/responses/{name}.json")).unwrap()
            };
            samples.push((recorded("listVirtualMachines"), recorded("listNetworks")));
        }
        for (vms, networks) in samples {
            assert_eq!(page::<Vm>(&vms).unwrap().items[0].nics[0].ip.as_deref(), Some("10.1.1.62"));
            let network = &page::<Network>(&networks).unwrap().items[0];
            assert!(network.offers("Firewall") && !network.offers("firewall"));
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_a_damaged_response_is_an_error_or_whole_items(at in 0..120_usize, cut in 0..6_usize, noise in r#"[\[\]{}",:0-9a-z\\-]{0,6}"#) {
            let mut body = r#"{"r":{"count":1,"loadbalancerrule":[{"id":"a","publicport":"80","privateport":30080,"cidrlist":"10.0.0.0/8","state":"Active"}]}}"#.to_owned();
            body.replace_range(at..at + cut, &noise);
            if let Ok(page) = page::<Rule>(&body) {
                prop_assert!(page.items.iter().all(|rule| !rule.id.is_empty()));
            }
        }

        #[test]
        fn fuzz_a_version_reads_back_as_it_prints(text in r"[0-9.\-é]{0,14}") {
            if let Ok(version) = text.parse::<Version>() {
                prop_assert_eq!(version.to_string().parse(), Ok(version));
            }
        }
    }
}
