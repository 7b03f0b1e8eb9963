//! The commands. Their fence is never opened, so they cannot write to the cloud.

mod check;
mod finding;
mod instances;
mod permissions;
mod plan;
mod survey;
mod terminal;
mod verify;

use std::process::ExitCode;

use regex_lite::{Regex, RegexBuilder};
pub(crate) use terminal::print;
use tokio::time::Instant;

use self::survey::{Report, Survey};
use crate::app::connector::Connector;
use crate::app::invocation::Invocation;
use crate::app::signals::Signals;
use crate::{Error, Flags, Result};

pub(crate) enum Command {
    Check,
    Plan,
    Instances(Option<Regex>),
    /// With the backend's image, if it is given.
    Verify(Option<String>),
    /// What `verify` runs in its pod, with the token to respond with.
    VerifyBackend(String),
}

impl Command {
    /// `None` for no command, which runs the controller.
    pub fn parse(words: &[String]) -> Result<Option<Self>> {
        let command = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => return Ok(None),
            ["check"] => Self::Check,
            ["plan"] => Self::Plan,
            ["instances"] => Self::Instances(None),
            ["instances", pattern] => Self::Instances(Some(whole_name(pattern)?)),
            ["verify"] => Self::Verify(None),
            ["verify", image] => Self::Verify(Some(image.to_owned())),
            ["verify-backend", token] => Self::VerifyBackend(token.to_owned()),
            ["instances" | "verify", _, stray, ..]
            | ["check" | "plan", stray, ..]
            | [stray, ..] => {
                let remedy = match crate::config::parse_bool(stray) {
                    Ok(_) => format!("a boolean flag is written --name={stray}"),
                    Err(_) => "the commands are check, plan, instances [REGEX] and verify [IMAGE]"
                        .to_owned(),
                };
                return Err(
                    Error::invalid(format!("unexpected argument \"{stray}\"")).remedy(remedy)
                );
            }
        };
        Ok(Some(command))
    }
}

/// Quotes that a shell left in are dropped, and the pattern must match the whole name.
fn whole_name(pattern: &str) -> Result<Regex> {
    let pattern = pattern.trim_matches(['"', '\'']);
    let compile = |pattern: &str| RegexBuilder::new(pattern).size_limit(1 << 20).build();
    // Compiled alone first, so that a stray parenthesis cannot escape the anchors.
    compile(pattern).and_then(|_| compile(&format!("^(?:{pattern})$"))).map_err(|cause| {
        Error::invalid(format!("\"{pattern}\" is not a regular expression: {cause}"))
    })
}

pub(crate) async fn run(command: Command, invocation: Invocation) -> Result<ExitCode> {
    // The others have nothing to clean up, so a signal may end them at once.
    let signals = match command {
        Command::Verify(_) | Command::VerifyBackend(_) => Signals::listen()?,
        _ => Signals::default(),
    };
    let (text, exit_code) = execute(command, invocation, &signals).await?;
    Ok(if print(&text) == ExitCode::SUCCESS {
        ExitCode::from(exit_code)
    } else {
        ExitCode::FAILURE
    })
}

/// The command's output and exit code.
pub(crate) async fn execute(
    command: Command,
    invocation: Invocation,
    signals: &Signals,
) -> Result<(String, u8)> {
    let Invocation { provider, profile, flags, controllers, .. } = invocation;
    let connector = Connector::new(provider, flags, true).await;
    let survey =
        Survey { setup: &connector.setup, controllers: &controllers, since: Instant::now() };
    let (cloud, flags) = (connector.connect(), survey.setup.flags());
    Ok(match command {
        Command::Check => render(flags, &check::run(&survey, &profile, cloud.await).await),
        Command::Plan => render(flags, &plan::run(&survey, &cloud.await?).await?),
        Command::Instances(pattern) => {
            render(flags, &instances::run(&survey, &cloud.await?, pattern).await?)
        }
        Command::Verify(image) => {
            render(flags, &verify::run(&survey, &profile, &cloud.await?, image, signals).await?)
        }
        Command::VerifyBackend(token) => {
            verify::backend::serve(token, signals).await?;
            (String::new(), 0)
        }
    })
}

fn render(flags: &Flags, report: &impl Report) -> (String, u8) {
    let text = match flags.text("output") {
        "json" => format!("{:#}\n", serde_json::json!(report)),
        _ => report.to_text(),
    };
    (text, report.exit_code())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_only() {
        let pattern = whole_name("\"web|db-.*\"").unwrap();
        assert_eq!(
            ["web", "db-1", "web-1", "xdb-1"].map(|name| pattern.is_match(name)),
            [true, true, false, false]
        );
        assert!(whole_name("a)|(b").is_err());
    }

    #[test]
    fn a_boolean_after_a_space_is_explained() {
        let error = Command::parse(&["false".into()]).err().unwrap();
        assert!(error.to_string().ends_with("a boolean flag is written --name=false"), "{error}");
    }
}
