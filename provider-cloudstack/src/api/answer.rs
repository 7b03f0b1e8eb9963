//! Reads the server's answers: the wrapper, errors, pages and jobs.

use std::collections::BTreeMap;

use ccm_core::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Listed;

/// An error, as an answer or as the result of a job.
#[derive(Deserialize)]
struct Refusal {
    errorcode: u16,
    #[serde(default)]
    errortext: String,
}

impl Refusal {
    fn into_error(self) -> Error {
        let Self { errorcode: code, errortext: text } = self;
        let error = Error::from_status(code, format_args!("{text:.400}"));
        match code {
            401 => error.remedy(
                "check api-key and secret-key, that the user is enabled, and this machine's clock",
            ),
            432 => error
                .with_kind(ErrorKind::Denied)
                .remedy("allow the command in the role of the key's account"),
            531 => error
                .with_kind(ErrorKind::Denied)
                .remedy("check project-id, and that the key's account owns the nodes"),
            431 if text.contains("Invalid parameter projectid ") => {
                error.with_kind(ErrorKind::Invalid).remedy("check project-id in the cloud-config")
            }
            532 => error.remedy(
                "raise the limit of the account or project, or release an unused public address",
            ),
            533 => error.remedy(
                "the zone's pool of public addresses is full: release one, or have a range added",
            ),
            _ => error,
        }
    }
}

/// Whether the server turned a call down before it did anything. After any other failure, a write
/// may have taken effect.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.status(), Some(401 | 429..=432 | 531..=533 | 535 | 537))
}

/// Whether the server says that it never had the entity in the parameter `id`.
pub fn is_unknown_id(error: &Error) -> bool {
    let text = error.to_string();
    error.status() == Some(431)
        && text.contains("Invalid parameter id value=")
        && text.contains("entity does not exist")
}

/// The one value inside an answer, whatever its name.
pub fn unwrap(status: u16, body: &[u8]) -> Result<&RawValue> {
    let wrapper = serde_json::from_slice::<BTreeMap<String, &RawValue>>(body)
        .ok()
        .filter(|wrapper| wrapper.len() == 1);
    let value = wrapper
        .and_then(|wrapper| wrapper.into_values().next())
        .filter(|value| value.get().starts_with('{'));
    if let Some(refusal) = value.and_then(|value| serde_json::from_str::<Refusal>(value.get()).ok())
    {
        return Err(refusal.into_error());
    }
    // The body is not quoted: a proxy's error page may repeat the URL, and so the key.
    value.filter(|_| status == 200).ok_or_else(|| {
        Error::from_status(status, "the answer is not CloudStack's")
            .remedy("check api-url, which usually ends in /client/api, and any proxy")
    })
}

pub fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T> {
    serde_json::from_str(value.get())
        .map_err(|why| Error::transient(format!("unexpected answer: {:.200}", why.to_string())))
}

/// One page of a listing.
pub struct Page<T> {
    /// The total over all pages.
    pub count: usize,
    pub items: Vec<T>,
}

impl<T: Listed> Page<T> {
    pub fn read(value: &RawValue) -> Result<Self> {
        let mut fields: BTreeMap<String, &RawValue> = parse(value)?;
        let count = fields.remove("count").map(parse).transpose()?.unwrap_or(0);
        let items: Vec<T> = match fields.get(T::KEY) {
            Some(items) => parse(items)?,
            // An empty listing can delete a Node, so nothing else may pass for one.
            None if fields.is_empty() => Vec::new(),
            None => {
                return Err(Error::transient(format!(
                    "unexpected answer: it has no key {}",
                    T::KEY
                )));
            }
        };
        if items.iter().any(|item| item.id().is_empty()) {
            return Err(Error::transient("unexpected answer: an item has no id"));
        }
        Ok(Self { count, items })
    }
}

/// What a command answers when it has queued a job.
#[derive(Debug, Deserialize)]
pub struct Queued {
    #[serde(rename = "jobid")]
    pub job: String,
    /// The entity that a creating command has already recorded.
    #[serde(default)]
    pub id: String,
}

/// The state of a job.
#[derive(Debug)]
pub enum Progress {
    Running,
    Done(serde_json::Value),
    Failed(Error),
}

impl Progress {
    pub fn read(value: &RawValue) -> Result<Self> {
        #[derive(Deserialize)]
        struct Job {
            jobstatus: u8,
            #[serde(default)]
            jobresult: serde_json::Value,
        }
        let Job { jobstatus, jobresult } = parse(value)?;
        Ok(match jobstatus {
            0 => Self::Running,
            1 if jobresult["success"] != false => Self::Done(jobresult),
            _ => Self::Failed(match Refusal::deserialize(&jobresult) {
                Ok(refusal) => refusal.into_error(),
                Err(_) => {
                    Error::transient(format!("the job failed: {:.400}", jobresult.to_string()))
                }
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::{Address, FirewallRule, Network, Rule, Version, Vm};

    fn page<T: Listed>(body: &str) -> Result<Page<T>> {
        Page::read(unwrap(200, body.as_bytes())?)
    }

    fn refusal(code: u16, text: &str) -> Error {
        let body =
            format!(r#"{{"xresponse":{{"uuidList":[],"errorcode":{code},"errortext":"{text}"}}}}"#);
        unwrap(code, body.as_bytes()).unwrap_err()
    }

    fn job(fields: &str) -> Progress {
        Progress::read(
            unwrap(200, format!(r#"{{"queryasyncjobresultresponse":{{{fields}}}}}"#).as_bytes())
                .unwrap(),
        )
        .unwrap()
    }

    #[test]
    fn only_cloudstacks_own_empty_listing_is_empty() {
        assert!(page::<Vm>(r#"{"anyname":{}}"#).unwrap().items.is_empty());
        assert_eq!(page::<Vm>(r#"{"r":{"count":7}}"#).unwrap().count, 7);
        for body in [
            "",
            "{}",
            "<html>",
            r#"{"r":null}"#,
            r#"{"a":{},"b":{}}"#,
            r#"{"r":{"message":"no"}}"#,
            r#"{"r":{"virtualmachine":[{}]}}"#,
        ] {
            assert!(page::<Vm>(body).is_err(), "{body}");
        }
        assert!(unwrap(404, br#"{"r":{}}"#).is_err());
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
        assert!(is_unknown_id(&about("id")));
        assert!(!is_unknown_id(&about("projectid")));
    }

    #[test]
    fn a_job_runs_succeeds_or_fails() {
        assert!(matches!(job(r#""jobstatus":0"#), Progress::Running));
        assert!(matches!(job(r#""jobstatus":1,"jobresult":{"success":true}"#), Progress::Done(_)));
        assert!(matches!(
            job(r#""jobstatus":1,"jobresult":{"success":false}"#),
            Progress::Failed(_)
        ));
        assert!(matches!(
            job(r#""jobstatus":2,"jobresulttype":"text","jobresult":"no""#),
            Progress::Failed(_)
        ));
        let failed = job(r#""jobstatus":2,"jobresult":{"errorcode":431,"errortext":"no"}"#);
        assert!(matches!(failed, Progress::Failed(error) if error.status() == Some(431)));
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

    /// Answers recorded on real servers are checked too when `CCM_SPECS_DIR` holds them.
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
        fn a_damaged_answer_is_an_error_or_whole_items(at in 0..120_usize, cut in 0..6_usize, noise in r#"[\[\]{}",:0-9a-z\\-]{0,6}"#) {
            let mut body = r#"{"r":{"count":1,"loadbalancerrule":[{"id":"a","publicport":"80","privateport":30080,"cidrlist":"10.0.0.0/8","state":"Active"}]}}"#.to_owned();
            body.replace_range(at..at + cut, &noise);
            if let Ok(page) = page::<Rule>(&body) {
                prop_assert!(page.items.iter().all(|rule| !rule.id.is_empty()));
            }
        }

        #[test]
        fn a_version_reads_back_as_it_prints(text in r"[0-9.\-é]{0,14}") {
            if let Ok(version) = text.parse::<Version>() {
                prop_assert_eq!(version.to_string().parse(), Ok(version));
            }
        }
    }
}
