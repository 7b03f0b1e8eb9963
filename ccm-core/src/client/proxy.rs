//! Which proxy the environment names for a URL, by Go's rules.

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";
const EVERYTHING: &str = "*,0.0.0.0/0,::/0";

/// It has no `Debug`, since a proxy's URL may hold a password.
#[derive(Clone)]
pub(crate) struct Proxies {
    https: Option<String>,
    http: Option<String>,
    all: Option<String>,
    exempt: String,
}

impl Proxies {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            let spellings = [name, &name.to_lowercase()].map(&variable);
            spellings.into_iter().flatten().find(|value| !value.is_empty())
        };
        Self {
            https: read("HTTPS_PROXY"),
            http: read("HTTP_PROXY"),
            all: read("ALL_PROXY"),
            exempt: read("NO_PROXY").unwrap_or_default(),
        }
    }

    pub fn of_process() -> Self {
        let environment = crate::host::environment();
        Self::new(|name| environment.get(name).cloned())
    }

    /// As in kubectl, `ALL_PROXY` plays no part, and loopback is always reached directly.
    pub fn for_cluster(&self, url: &Uri) -> Option<String> {
        self.for_scheme(url).filter(|_| !self.exempts(url, LOOPBACK)).map(|proxy| complete(proxy))
    }

    pub fn for_cloud(&self, url: &Uri) -> Option<String> {
        let proxy = self.for_scheme(url).or(self.all.as_ref());
        proxy.filter(|_| !self.exempts(url, "")).map(|proxy| complete(proxy))
    }

    fn for_scheme(&self, url: &Uri) -> Option<&String> {
        if url.scheme_str() == Some("http") { self.http.as_ref() } else { self.https.as_ref() }
    }

    /// The matcher knows domains and CIDRs. Go's `host:port`, `*.domain` and `*` are put in its terms.
    fn exempts(&self, url: &Uri, also: &str) -> bool {
        let usual_port = if url.scheme_str() == Some("http") { 80 } else { 443 };
        let port = format!(":{}", url.port_u16().unwrap_or(usual_port));
        let entries = self.exempt.split(',').map(|entry| match entry.trim() {
            "*" => EVERYTHING,
            entry => entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['*', '[', ']']),
        });
        let entries: Vec<&str> = entries.chain([also]).collect();
        Matcher::builder().all("proxy").no(entries.join(",")).build().intercept(url).is_none()
    }
}

/// Go takes a bare `host:port` for an HTTP proxy, and leaves it to a SOCKS proxy to resolve names.
fn complete(proxy: &str) -> String {
    match proxy.split_once("://") {
        None => format!("http://{proxy}"),
        Some(("socks5", rest)) => format!("socks5h://{rest}"),
        Some(_) => proxy.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_cluster(environment: &[(&str, &str)], url: &str) -> Option<String> {
        let variable = |name: &str| {
            environment.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into())
        };
        Proxies::new(variable).for_cluster(&url.parse().unwrap())
    }

    #[test]
    fn a_proxy_is_chosen_by_the_urls_scheme_and_needs_none_itself() {
        let environment = [("HTTPS_PROXY", ""), ("https_proxy", "host:3128"), ("ALL_PROXY", "b")];
        assert_eq!(for_cluster(&environment, "https://api.example").unwrap(), "http://host:3128");
        assert_eq!(for_cluster(&environment, "http://api.example"), None);
    }

    #[test]
    fn no_proxy_reads_as_in_go() {
        for (exempt, url, is_direct) in [
            ("a,,b,", "https://b", true),
            ("a,,b,", "https://c", false),
            ("", "https://127.0.0.1:6443", true),
            ("", "https://[::1]:6443", true),
            ("", "https://localhost", true),
            ("*", "https://192.0.2.1", true),
            ("x, 192.0.2.0/24", "https://192.0.2.1:6443", true),
            ("*.example.com", "https://api.example.com", true),
            ("example.com", "https://api.example.com", true),
            ("example.com", "https://myexample.com", false),
            ("api.example:443", "https://api.example", true),
            ("api.example:443", "https://api.example:6443", false),
            ("[2001:db8::1]:6443", "https://[2001:db8::1]:6443", true),
        ] {
            let proxy = for_cluster(&[("HTTPS_PROXY", "host:3128"), ("NO_PROXY", exempt)], url);
            assert_eq!(proxy.is_none(), is_direct, "{exempt} {url}");
        }
    }
}
