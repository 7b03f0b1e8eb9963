//! The settings, from the environment and the optional INI cloud-config.
//!
//! A variable that is not empty wins over the file. No message repeats a URL or a key.

use std::time::Duration;

use ccm_core::config::{ini, parse_duration, parse_url};
use ccm_core::{Error, Problems, Result, Secret, Setup};
use reqwest::Url;

const DEFAULT_METADATA_URL: &str = "http://rancher-metadata/2016-07-29";
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_BALANCER_TIMEOUT: Duration = Duration::from_secs(60);

const CATTLE_URL: Setting = Setting { variable: "CATTLE_URL", key: "cattle-url" };
const ACCESS_KEY: Setting = Setting { variable: "CATTLE_ACCESS_KEY", key: "cattle-access-key" };
const SECRET_KEY: Setting = Setting { variable: "CATTLE_SECRET_KEY", key: "cattle-secret-key" };
const METADATA_URL: Setting = Setting { variable: "RANCHER_METADATA_URL", key: "metadata-url" };
const BALANCER_TIMEOUT: Setting =
    Setting { variable: "RANCHER_BALANCER_TIMEOUT", key: "balancer-timeout" };
/// The Go client library's variable, in whole seconds. As in Go, 0 means the default.
const REQUEST_TIMEOUT: &str = "RANCHER_CLIENT_TIMEOUT";

const GLOBAL: ini::Schema = ini::Schema::new(
    "Global",
    &[CATTLE_URL.key, ACCESS_KEY.key, SECRET_KEY.key, METADATA_URL.key, BALANCER_TIMEOUT.key],
);

#[derive(Clone, Debug)]
pub struct Config {
    /// The root of the `v2-beta` API, or the schemas of one environment.
    pub cattle_url: Url,
    /// `None` for a server with access control off.
    pub key: Option<ApiKey>,
    pub request_timeout: Duration,
    /// `None` when the metadata service is not to be used.
    pub metadata_url: Option<Url>,
    /// How long a balancer may stay in transition before that counts as a failure.
    pub balancer_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct ApiKey {
    pub access: Secret,
    pub secret: Secret,
}

#[derive(Clone, Copy)]
struct Setting {
    variable: &'static str,
    key: &'static str,
}

impl Config {
    pub fn load(setup: &Setup) -> Result<Self> {
        let variable = |name: &str| {
            setup.env_is_set(name).then(|| setup.env(name).unwrap_or_default().to_owned())
        };
        let parse = |file: &str| Self::parse(file, variable);
        setup.cloud_config(parse)?.map_or_else(|| parse(""), Ok)
    }

    /// The id of the environment that the URL selects.
    pub fn environment(&self) -> Option<&str> {
        project_path(&self.cattle_url).map(|(id, _)| id)
    }

    /// Reports every problem at once. `file` is empty when there is no cloud-config.
    fn parse(file: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let file = GLOBAL.parse(file)?;
        // A Secret made with `echo` ends in a newline, which is never part of the value.
        let given = |name, text: Option<&str>| Some((name, text?.trim().to_owned()));
        let from_environment = |name| given(name, variable(name).as_deref());
        let is_filled = |(_, text): &Given| !text.is_empty();
        let find = |Setting { variable, key }| match from_environment(variable) {
            Some(given) if is_filled(&given) => Some(given),
            empty => given(key, file.text(key)).or(empty),
        };
        let filled = |setting| find(setting).filter(is_filled);

        let mut problems = Problems::default();
        let missing =
            || Error::invalid("no Cattle URL: set CATTLE_URL, or cattle-url in the cloud-config");
        let cattle_url = read(filled(CATTLE_URL), api_root).and_then(|url| url.ok_or_else(missing));
        problems.keep(cattle_url.as_ref());
        let [access, secret] = [ACCESS_KEY, SECRET_KEY].map(|it| Some(Secret::new(filled(it)?.1)));
        if access.is_some() != secret.is_some() {
            let Setting { variable, key } = if access.is_none() { ACCESS_KEY } else { SECRET_KEY };
            problems.add(format_args!(
                "half of the API key is missing: set {variable}, or {key} in the cloud-config"
            ));
        }
        let metadata_url = find(METADATA_URL).or(given("", Some(DEFAULT_METADATA_URL)));
        let metadata_url = problems.keep(read(metadata_url.filter(is_filled), http_url)).flatten();
        let request_timeout = read(from_environment(REQUEST_TIMEOUT).filter(is_filled), seconds);
        let request_timeout = problems.keep(request_timeout).flatten().filter(|it| !it.is_zero());
        let balancer_timeout = problems.keep(read(filled(BALANCER_TIMEOUT), parse_duration));
        problems.finish()?;
        Ok(Self {
            cattle_url: cattle_url?,
            key: access.zip(secret).map(|(access, secret)| ApiKey { access, secret }),
            request_timeout: request_timeout.unwrap_or(DEFAULT_REQUEST_TIMEOUT),
            metadata_url,
            balancer_timeout: balancer_timeout.flatten().unwrap_or(DEFAULT_BALANCER_TIMEOUT),
        })
    }
}

/// The name under which the user gave a setting, and its text.
type Given = (&'static str, String);

fn read<T>(given: Option<Given>, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    given.map(|(name, text)| parse(&text).map_err(|error| error.context(name))).transpose()
}

fn http_url(text: &str) -> Result<Url> {
    let url = parse_url(text)?;
    if url.query().is_some() || url.fragment().is_some() {
        return Err(Error::invalid("the URL has a query or fragment")
            .remedy("to select an environment, end it in /v2-beta/projects/<id>"));
    }
    Ok(url)
}

/// Cattle injects a URL that ends in `/v1`, an API whose balancers have no port rules.
fn api_root(text: &str) -> Result<Url> {
    let mut url = http_url(text)?;
    let path = url.path().trim_end_matches('/');
    let below_version = if path.is_empty() { Some("") } else { path.strip_prefix("/v1") };
    if let Some(rest) = below_version.filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        url.set_path(&format!("/v2-beta{rest}"));
    }
    // Cattle selects an environment only if a segment follows its id.
    if let Some((_, "")) = project_path(&url) {
        url.set_path(&format!("{}/schemas", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

/// The id after `/projects/` in a URL's path, and what follows it.
fn project_path(url: &Url) -> Option<(&str, &str)> {
    let (_, below) = url.path().trim_end_matches('/').split_once("/projects/")?;
    Some(below.split_once('/').unwrap_or((below, "")))
}

fn seconds(text: &str) -> Result<Duration> {
    let refusal = |_| Error::invalid("this is not a number of seconds; write one such as 10");
    Ok(Duration::from_secs(text.parse::<u16>().map_err(refusal)?.into()))
}

/// These tests only parse: nothing here connects to any of the URLs.
#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FILE: &str = "[Global]\ncattle-url = http://127.0.0.1:8080\ncattle-access-key = A\ncattle-secret-key = s3cret\n\
        metadata-url = http://127.0.0.1:8081/latest\n";

    fn parse(file: &str, variables: &[(&str, &str)]) -> Result<Config> {
        Config::parse(file, |name| {
            variables.iter().find(|(set, _)| *set == name).map(|(_, text)| (*text).to_owned())
        })
    }

    #[test]
    fn the_path_names_v2_beta_and_selects_its_environment() {
        for (path, expected) in [
            ("", "/v2-beta"),
            ("/", "/v2-beta"),
            ("/v1", "/v2-beta"),
            ("/v1/", "/v2-beta"),
            ("/v1/projects/1a5", "/v2-beta/projects/1a5/schemas"),
            ("/v2-beta/projects/1a5", "/v2-beta/projects/1a5/schemas"),
            ("/projects/projects", "/projects/projects/schemas"),
            ("/v10", "/v10"),
            ("/rancher/v1", "/rancher/v1"),
        ] {
            assert_eq!(
                api_root(&format!("http://127.0.0.1:8080{path}")).unwrap().path(),
                expected,
                "{path}"
            );
        }
    }

    #[test]
    fn a_variable_wins_over_the_file_unless_it_is_empty() {
        let variables =
            [("CATTLE_URL", ""), ("CATTLE_SECRET_KEY", "newer\n"), ("RANCHER_CLIENT_TIMEOUT", "3")];
        let config = parse(FILE, &variables).unwrap();
        assert_eq!(config.cattle_url.as_str(), "http://127.0.0.1:8080/v2-beta");
        assert_eq!(config.key.unwrap().secret.expose(), "newer");
        assert_eq!((config.request_timeout.as_secs(), config.balancer_timeout.as_secs()), (3, 60));
    }

    #[test]
    fn an_empty_metadata_url_turns_metadata_off() {
        let url = |file: &str, variables: &[_]| {
            parse(file, variables).unwrap().metadata_url.map(String::from)
        };
        let empty = [("CATTLE_URL", "http://127.0.0.1"), ("RANCHER_METADATA_URL", "")];
        assert_eq!(url("", &empty), None);
        assert_eq!(url(&format!("{FILE}metadata-url =\n"), &[]), None);
        assert_eq!(url(FILE, &empty).unwrap(), "http://127.0.0.1:8081/latest");
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let saved = format!(
            "\u{feff}; Rancher\r\n{}",
            FILE.replace("= s3cret", "=  \"s3cret\" ; key").replace('\n', " \r\n")
        );
        let (saved, clean) = (parse(&saved, &[]).unwrap(), parse(FILE, &[]).unwrap());
        assert_eq!(format!("{saved:?}"), format!("{clean:?}"));
        assert_eq!(saved.key.unwrap().secret.expose(), "s3cret");
    }

    #[test]
    fn every_problem_is_named_and_no_secret_is() {
        let file = "[Global]\ncattle-url = http://A:s3cret@127.0.0.1\ncattle-secret-key = s3cret\nbalancer-timeout = 5";
        let variables =
            [("RANCHER_METADATA_URL", "127.0.0.1:8081"), ("RANCHER_CLIENT_TIMEOUT", "10s")];
        let message = parse(file, &variables).unwrap_err().to_string();
        for expected in [
            "cattle-url: the URL holds a user or password",
            "set CATTLE_ACCESS_KEY",
            "RANCHER_METADATA_URL: this is not a URL",
            "RANCHER_CLIENT_TIMEOUT: this is not a number of seconds",
            "balancer-timeout: \"5\" is not a duration",
        ] {
            assert!(message.contains(expected), "{expected} is not in: {message}");
        }
        assert!(!format!("{message} {:?}", parse(FILE, &[])).contains("s3cret"));
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_config(
            place in 0..FILE.len(),
            cut in 0..8usize,
            text in r#"([\[\]=;"\\\n ]|.){0,8}"#,
            variable in prop::sample::select(&[CATTLE_URL.variable, METADATA_URL.variable, BALANCER_TIMEOUT.variable, REQUEST_TIMEOUT]),
            value in r"(http://127\.0\.0\.1)?(/v1|/projects|/1a5|/|[0-9]{1,20}[smh]?|.){0,5}",
        ) {
            let file = format!("{}{text}{}", &FILE[..place], FILE.get(place + cut..).unwrap_or_default());
            match parse(&file, &[(variable, &value)]) {
                Ok(config) => prop_assert!(project_path(&config.cattle_url).is_none_or(|(_, rest)| !rest.is_empty())),
                Err(error) => prop_assert_eq!(error.kind(), ccm_core::ErrorKind::Invalid),
            }
        }
    }
}
