//! The management server's front door: signature, expiry, role and throttle, in the real server's order.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use ring::hmac;
use serde_json::{Value, json};

use crate::call::Call;
use crate::fault::{Fault, Response};
use crate::{Cloud, Role, commands};

/// How far ahead `expires` may lie under `enforce.post.requests.and.timestamps`.
const LONGEST_VALIDITY: SignedDuration = SignedDuration::from_mins(15);

impl Cloud {
    /// The HTTP status and body for a request with these decoded parameters.
    pub(crate) fn respond(
        &mut self,
        is_post: bool,
        parameters: &[(String, String)],
    ) -> (u16, Value) {
        self.finish_due_jobs();
        let call = Call::new(parameters);
        let (status, body) = match self.execute(is_post, parameters, &call) {
            Ok(body) => (200, body),
            Err(fault) => (fault.code, fault.to_json()),
        };
        let mut body = json!({format!("{}response", call.command().to_lowercase()): body});
        drop_nulls(&mut body);
        (status, body)
    }

    fn execute(&mut self, is_post: bool, parameters: &[(String, String)], call: &Call) -> Response {
        let unverified =
            || Fault::new(401, "unable to verify user credentials and/or request signature");
        let command = call.command();
        let handler = commands::handler(self, command).ok_or_else(unverified)?;
        let signature = call.get("signature").ok_or_else(unverified)?;
        let expires = call.get("expires").and_then(|text| text.parse::<Timestamp>().ok());
        let valid = self.now()..=self.now() + LONGEST_VALIDITY;
        let expired = call.get("signatureversion") == Some("3")
            && !expires.is_some_and(|at| valid.contains(&at));
        let secret =
            call.get("apikey").and_then(|key| self.settings.keys.get(key)).filter(|_| !expired);
        let expected = sign(parameters, secret.ok_or_else(unverified)?);
        if self.settings.denied.contains(command) || !self.settings.role.allows(command) {
            return Err(Fault::new(
                432,
                format!("The API [{command}] does not exist or is not available for the account."),
            ));
        }
        if let Some(project) = call.get("projectid").filter(|_| !self.settings.is_project_member) {
            let text = format!(
                "The API [{command}] does not exist or is not available for this account/user in project [{project}]."
            );
            return Err(Fault::new(432, text));
        }
        if let Some(most) = self.settings.throttle.filter(|_| self.settings.role != Role::RootAdmin)
        {
            self.throttle.admit(most, self.settings.throttle_interval)?;
        }
        if signature != expected {
            return Err(unverified());
        }
        // As with `enforce.post.requests.and.timestamps`. The real server would respond the second in XML.
        if !is_post && commands::changes_state(command) {
            return Err(Fault::new(
                405,
                "State changing command needs to be sent using POST request",
            ));
        }
        if call.get("response") != Some("json") {
            return Err(Fault::new(400, "The simulator responds only with response=json"));
        }
        call.check(self)?;
        handler(self, call)
    }
}

/// The signature that the server expects. Values are encoded as by Java's `URLEncoder`, with `%20` for a space.
pub(crate) fn sign(parameters: &[(String, String)], secret: &str) -> String {
    let mut sorted: Vec<_> =
        parameters.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("signature")).collect();
    sorted.sort();
    let mut text = String::new();
    for (name, value) in sorted {
        let _ = write!(text, "&{name}=");
        for byte in value.bytes() {
            match byte {
                b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'*' | b'_' => {
                    text.push(byte.into())
                }
                _ => drop(write!(text, "%{byte:02X}")),
            }
        }
    }
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes());
    BASE64_STANDARD.encode(hmac::sign(&key, text.trim_start_matches('&').to_lowercase().as_bytes()))
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(query: &str) -> Vec<(String, String)> {
        query
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    fn send(cloud: &mut Cloud, query: &str) -> (u16, Value) {
        let mut parameters =
            pairs(&format!("apiKey=sandbox-api-key-0&response=json&command={query}"));
        parameters.push(("signature".into(), sign(&parameters, "sandbox-secret-key-0")));
        let (status, body) = cloud.respond(true, &parameters);
        (status, body.as_object().unwrap().values().next().unwrap().clone())
    }

    #[test]
    fn a_tilde_is_signed_in_its_encoded_form() {
        let parameters = pairs("apiKey=Test-Key_01&response=json&command=listProjects&name=a~b");
        assert_eq!(sign(&parameters, "test-Secret_02"), "5Cmsk2df5fmoG83Af0UTn8E9S6I=");
    }

    #[test]
    fn refusals_carry_the_servers_codes() {
        let mut cloud = Cloud::default();
        cloud.settings.role = Role::User;
        let soon = (cloud.now() + LONGEST_VALIDITY).strftime("%Y-%m-%dT%H:%M:%S+0000");
        for (query, status) in [
            (format!("listCapabilities&signatureversion=3&expires={soon}").as_str(), 200),
            ("listCapabilities&signatureversion=3&expires=2999-01-02T03:04:05+0000", 401),
            ("listCapabilities&signatureversion=3&expires=2001-01-02T03:04:05Z", 401),
            ("listCapabilities&signatureversion=3", 401),
            ("listcapabilities", 401),
            ("listManagementServersMetrics", 432),
            ("listVirtualMachines&id=never-issued", 431),
            ("listVirtualMachines&page=1", 431),
            ("listVirtualMachines&page=1&pagesize=501", 431),
        ] {
            assert_eq!(send(&mut cloud, query).0, status, "{query}");
        }
        cloud.settings.keys.insert("sandbox-api-key-0".into(), "another".into());
        assert_eq!(send(&mut cloud, "listCapabilities").0, 401);
    }

    #[test]
    fn a_throttled_account_is_told_how_long_to_wait() {
        let mut cloud = Cloud::default();
        cloud.settings.throttle = Some(0);
        assert_eq!(send(&mut cloud, "listCapabilities").0, 200, "a root admin is exempt");
        cloud.settings.role = Role::User;
        let (status, body) = send(&mut cloud, "listCapabilities");
        assert!(status == 429 && body["errortext"].to_string().contains("retry after ["), "{body}");
    }

    #[test]
    fn listings_are_cut_silently_at_the_page_size() {
        let mut cloud = Cloud::default();
        cloud.settings.page_size = 2;
        assert_eq!(send(&mut cloud, "listVirtualMachines").1, json!({}));
        for name in ["a", "b", "c"] {
            cloud.add_vm(name);
        }
        let first = send(&mut cloud, "listVirtualMachines").1;
        assert_eq!(
            (&first["count"], first["virtualmachine"].as_array().unwrap().len()),
            (&json!(3), 2)
        );
        assert_eq!(
            send(&mut cloud, "listVirtualMachines&page=3&pagesize=2").1,
            json!({"count": 3})
        );
    }
}
