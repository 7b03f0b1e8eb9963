//! Request signatures, by the rule that the server applies when it checks them.

use base64::prelude::{BASE64_STANDARD, Engine};
use ccm_core::Secret;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha1::Sha1;

/// Java's `URLEncoder` with `%20` for a space. Unlike in RFC 3986, `*` stays and `~` does not.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'*').remove(b'_');

/// The parameters and their signature, as a query string or a form body, and the signature alone.
pub fn signed_query(mut parameters: Vec<(&str, &str)>, secret: &Secret) -> (String, Secret) {
    parameters.sort_unstable();
    let pair = |(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED));
    let text = Vec::from_iter(parameters.into_iter().map(pair)).join("&");
    let mut mac = Hmac::<Sha1>::new_from_slice(secret.expose().as_bytes())
        .expect("HMAC takes a key of any length");
    mac.update(text.to_ascii_lowercase().as_bytes());
    let signature = Secret::new(BASE64_STANDARD.encode(mac.finalize().into_bytes()));
    // Names are signed bare, but the brackets of `tags[0].key` are not valid in a URL.
    let text = text.replace('[', "%5B").replace(']', "%5D");
    (format!("{text}&{}", pair(("signature", signature.expose()))), signature)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_match_the_servers() {
        let expiring = |at| [("signatureversion", "3"), ("expires", at)];
        let vectors = [
            ("listCapabilities", vec![], "UtmmPh76GaZDiVN2SZ7cQ5YRS6Q="),
            (
                "listVirtualMachines",
                [
                    [("keyword", "Web Node*1"), ("details", "min,nics")],
                    expiring("2030-01-02T03:04:05Z"),
                ]
                .concat(),
                "2BGmCwCuEU46IGcbMMKjBcp4O5c=",
            ),
            (
                "createFirewallRule",
                [
                    [("cidrlist", "10.0.0.0/8,192.0.2.0/24"), ("protocol", "tcp")],
                    expiring("2030-01-02T03:04:05+0000"),
                ]
                .concat(),
                "0oXCkgFylGHV0i6B9jvG44ptWPs=",
            ),
            (
                "createTags",
                vec![
                    ("resourcetype", "PublicIpAddress"),
                    ("tags[0].key", "Zürich [Ä]"),
                    ("tags[0].value", "a+b=c&日"),
                ],
                "jQ6VKAzS8wixTSV92PS+IqSYxFs=",
            ),
            ("listProjects", vec![("name", "a~b")], "5Cmsk2df5fmoG83Af0UTn8E9S6I="),
            ("listZones", vec![("Zed", "1")], "jjBjIHjrIHFzVkDOLkDkhVdnurc="),
        ];
        for (command, mut parameters, signature) in vectors {
            parameters.extend([
                ("command", command),
                ("apiKey", "Test-Key_01"),
                ("response", "json"),
            ]);
            let (query, _) = signed_query(parameters, &Secret::new("test-Secret_02"));
            let on_the_wire = signature.replace('+', "%2B").replace('=', "%3D");
            assert!(query.ends_with(&format!("&signature={on_the_wire}")), "{query}");
        }
    }

    #[test]
    fn a_value_cannot_add_a_parameter() {
        let (query, _) = signed_query(
            vec![("name", "a&command=x"), ("tags[0].key", "k")],
            &Secret::new("test-Secret_03"),
        );
        assert!(query.starts_with("name=a%26command%3Dx&tags%5B0%5D.key=k&signature="), "{query}");
    }
}
