//! The cloud-config: the Go controller's INI file.

use ccm_core::config::ini::Schema;
use ccm_core::{Error, Result, Secret};
use reqwest::Url;

use crate::api::{Endpoint, is_uuid};

/// `zone` is accepted and not used: in the Go controller it has no effect on any Node or Service.
const TEXTS: &[&str] = &[
    "api-url",
    "api-key",
    "secret-key",
    "project-id",
    "zone",
    "region",
    "version",
    "route-vpc-id",
];
const GLOBAL: Schema = Schema::new("Global", TEXTS).with_booleans(&["ssl-no-verify"]);

pub struct Config {
    pub endpoint: Endpoint,
    pub ssl_no_verify: bool,
    pub region: Option<String>,
    /// The VPC whose static routes lead to the pods.
    pub route_vpc: Option<String>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let global = GLOBAL.parse(text)?;
        let value = |key: &str| global.text(key).filter(|value| !value.is_empty());
        let required = ["api-url", "api-key", "secret-key"];
        let [Some(url), Some(key), Some(secret)] = required.map(value) else {
            let missing = Vec::from_iter(required.into_iter().filter(|key| value(key).is_none()));
            return Err(Error::invalid("no cloud provider config given")
                .remedy(format_args!("set {} in [Global]", missing.join(", "))));
        };
        // To gcfg these marks are part of the value, which would only show later, as a refused key.
        let is_misquoted =
            |key: &&&str| value(key).is_some_and(|value| value.starts_with(['\'', '‘', '“']));
        if let Some(key) = TEXTS.iter().find(is_misquoted) {
            return Err(Error::invalid(format!(
                "the value of {key} is in single or curly quotes; use \" or no quotes"
            )));
        }
        let is_plain =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().is_none();
        let url = Url::parse(url).ok().filter(is_plain).ok_or_else(|| {
            Error::invalid("api-url is not a URL such as https://cloud.example.com/client/api")
        })?;
        let version = value("version").map(str::parse).transpose();
        let version = version
            .map_err(|_| Error::invalid("version is not a CloudStack version such as 4.22.0"))?;
        let route_vpc = value("route-vpc-id").map(str::to_owned);
        if !route_vpc.as_deref().is_none_or(is_uuid) {
            return Err(Error::invalid("route-vpc-id is not the UUID of a VPC"));
        }
        let [project, region] = ["project-id", "region"].map(|key| value(key).map(str::to_owned));
        let (key, secret) = (Secret::new(key), Secret::new(secret));
        let endpoint = Endpoint { url, key, secret, project, version };
        let ssl_no_verify = global.boolean("ssl-no-verify").unwrap_or(false);
        Ok(Self { endpoint, ssl_no_verify, region, route_vpc })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CLEAN: &str = "[Global]\napi-url = https://cloud.example.com/client/api\napi-key = k3y\nsecret-key = s3cret==\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let full = format!(
            "{CLEAN}ssl-no-verify = true\nproject-id = shop\nzone = z\nregion = eu\nversion = 4.20.1.0\n"
        );
        let saved = [
            full.clone(),
            format!("\u{feff}{}", full.replace('\n', "\r\n")),
            full.replace(" = ", "\t\t= ").replace('\n', " \n\t"),
            full.replace(" = ", "=\"").replace('\n', "\" ; note\n").replacen("]\"", "]", 1),
        ];
        for text in saved {
            let Config { endpoint, ssl_no_verify, region, .. } = Config::parse(&text).unwrap();
            assert_eq!(endpoint.version, Some(crate::api::Version(4, 20, 1)));
            assert_eq!(endpoint.url.as_str(), "https://cloud.example.com/client/api");
            assert_eq!((endpoint.key.expose(), endpoint.secret.expose()), ("k3y", "s3cret=="));
            assert_eq!(
                (ssl_no_verify, endpoint.project.as_deref(), region.as_deref()),
                (true, Some("shop"), Some("eu"))
            );
        }
    }

    #[test]
    fn an_empty_value_is_no_value() {
        let config = Config::parse(&format!("{CLEAN}project-id =\nregion =\n")).unwrap();
        assert_eq!(
            (config.ssl_no_verify, config.endpoint.project, config.region),
            (false, None, None)
        );
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause_and_no_secret() {
        for (text, cause) in [
            (
                String::new(),
                "no cloud provider config given; set api-url, api-key, secret-key in [Global]",
            ),
            (format!("{CLEAN}api-key =\n"), "no cloud provider config given; set api-key in"),
            (format!("{CLEAN}version = new\n"), "version is not a CloudStack version"),
            (format!("{CLEAN}secretkey = s3cret\n"), "line 5: unknown key secretkey"),
            (format!("{CLEAN}secret-key = 's3cret'\n"), "secret-key is in single or curly quotes"),
            (
                format!("{CLEAN}api-url = cloud.example.com:8080/client/api\n"),
                "api-url is not a URL",
            ),
            (
                format!("{CLEAN}api-url = http://cloud.example.com/?secret=s3cret\n"),
                "api-url is not a URL",
            ),
        ] {
            let error = Config::parse(&text).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("s3cret"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_a_damaged_config_is_read_or_refused_in_one_line(
            at in 0..CLEAN.len(),
            cut in 0..8_usize,
            noise in r#"([\[\]"\\;#=\n\r ]|version|ssl-no-verify|.){0,12}"#,
        ) {
            let mut text = CLEAN.to_owned();
            text.replace_range(at..CLEAN.len().min(at + cut), &noise);
            if let Err(error) = Config::parse(&text) {
                prop_assert!(!error.to_string().contains('\n'));
            }
        }
    }
}
